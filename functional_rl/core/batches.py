"""What agents learn from."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl.tree import Tree


class Transition(NamedTuple):
    """Environment steps, for off-policy and offline agents. Every field leads with the same axes.

    `action` is what `env.step` received. `terminated` is true only where the task itself ended, not
    at a time limit, and `next_obs` is the last observation of an episode that ended either way.

    An absent field is `()`, which is an empty tree to both torch and optree. Prioritized replay
    fills in `weight`. n-step replay fills in `later_rewards`, [..., n - 1] padded with zeros, and
    `steps`, the number of steps from `obs` to `next_obs`. `extras` comes from `Agent.explore`.
    `signals` has a number for each step under each name in `Agent.signals`, such as a cost, and
    `later_signals` continues them as `later_rewards` does `reward`.
    """

    obs: Tree
    action: Tensor
    reward: Tensor
    terminated: Tensor
    next_obs: Tree
    truncated: Any = ()
    weight: Any = ()
    later_rewards: Any = ()
    steps: Any = ()
    extras: Tree = ()
    later_signals: Tree = ()
    signals: Tree = ()


class Rollout(NamedTuple):
    """T consecutive steps of N environments, for on-policy agents. Every field leads with [T, N].

    The fields are those of `Transition`. `valid` is false on the filler steps of a vector
    environment that resets on the next step; absent, every step counts.
    """

    obs: Tree
    action: Tensor
    reward: Tensor
    terminated: Tensor
    next_obs: Tree
    truncated: Tensor
    extras: Tree = ()
    valid: Any = ()
    signals: Tree = ()

    @classmethod
    def of(cls, steps: Transition, valid: Tensor | tuple[()] = ()) -> "Rollout":
        """Single steps, which lead with [T, N], as a rollout."""
        return cls(**{name: getattr(steps, name) for name in _SHARED}, valid=valid)

    def transitions(self) -> Transition:
        """The same steps, with a `weight` of 0 where they are not valid."""
        weight = self.valid.float() if present(self.valid) else ()
        return Transition(**{name: getattr(self, name) for name in _SHARED}, weight=weight)


_SHARED = [name for name in Rollout._fields if name in Transition._fields]


class Masked(NamedTuple):
    """Observations with the actions that they allow. Networks see only `obs`, and a policy obeys `mask`."""

    obs: Tree
    mask: Tensor


def present(value: object) -> bool:
    """Whether an optional field of a `Transition` or `Rollout` is filled in."""
    return bool(tree.leaves(value))


def stored_dtype(value: Tensor) -> torch.dtype:
    """The dtype in which a batch holds a value."""
    return torch.float32 if value.is_floating_point() else value.dtype
