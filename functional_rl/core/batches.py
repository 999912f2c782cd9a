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
