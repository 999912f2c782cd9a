"""`Policy`: a learner whose output is read as a distribution, and the actions that targets use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Masked
from functional_rl.core.settings import Setting, declare
from functional_rl.core.state import TrainState, Variables
from functional_rl.ops.distributions import (
    Categorical,
    Deterministic,
    Gaussian,
    MultiCategorical,
    SquashedGaussian,
)
from functional_rl.ops.targets import smooth_action
from functional_rl.phases.learner import Learner
from functional_rl.spaces import Actions, BoxActions, MultiDiscreteActions, check_shape
from functional_rl.tree import Tree

# (policy, state, next_obs, key) -> the next action, and a bonus to add to its value.
NextAction = Callable[["Policy", TrainState, Tree, Tensor], tuple[Tensor, Tensor | float]]


@dataclass(frozen=True)
class Policy:
    """`head` turns the learner's output into a distribution, with `mode()` and `sample(key)`.

    Action masks need its `masked(mask)` too. If the policy is `noisy`, a network that draws from
    `torch.randn` while it trains does so while it explores.
    """

    learner: Learner
    head: Callable[[Tree], Any]
    noisy: bool = False

    def read(self, output: Tree, obs: Tree) -> Any:
        """The distribution that the network's output for `obs` stands for, under any action mask."""
        distribution = self.head(output)
        if isinstance(obs, Masked) and not hasattr(distribution, "masked"):
            raise InputError(f"action masks need a distribution with masked(mask), got {type(distribution)}")
        return distribution.masked(obs.mask) if isinstance(obs, Masked) else distribution

    def __call__(self, state: TrainState, obs: Tree) -> Any:
        """The online network's distribution, with stored statistics and no dropout."""
        return self.of(state.variables[self.learner.name], obs)

    def of(self, variables: Variables, obs: Tree) -> Any:
        """The distribution under any variables, such as the target's."""
        return self.read(self.learner.network.apply(variables, obs), obs)

    def training(self, variables: Variables, obs: Tree, key: Tensor) -> tuple[Any, Variables]:
        """The distribution with batch statistics and dropout, and the updated variables."""
        output, variables = self.learner.network.apply_train(variables, obs, key=key)
        return self.read(output, obs), variables


def tanh_head(output: Tree) -> Deterministic:
    """Squash an actor's unbounded output, [B, A], into [-1, 1]."""
    if not isinstance(output, Tensor) or output.ndim != 2:
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a deterministic actor must return one tensor of shape [B, A], got {got}")
    return Deterministic(output.tanh())


def gaussian_head(output: Tree) -> Gaussian:
    """Read `(mean, log_std)`, or the two side by side, [B, 2A]. `log_std` is kept in [-20, 2]."""
    if isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] % 2 == 0:
        output = output.chunk(2, 1)
    if not isinstance(output, tuple | list) or len(output) not in (2, 3) or output[0].ndim != 2:
        got = tree.map(lambda x: str(list(x.shape)) if isinstance(x, Tensor) else type(x).__name__, output)
        raise InputError(f"a Gaussian actor must return (mean, log_std), each [B, A], or [B, 2A], got {got}")
    mean, log_std, *loadings = output
    if log_std.shape not in (mean.shape, mean.shape[1:]):
        raise InputError(
            f"log_std must be [B, A] or [A] like the mean, {list(mean.shape)}, got {list(log_std.shape)}"
        )
    return Gaussian(mean, log_std.clamp(-20.0, 2.0), *loadings)


def squashed_head(output: Tree) -> SquashedGaussian:
    """tanh of a Gaussian, from `(mean, log_std)` or the two side by side, [B, 2A] (SAC)."""
    return SquashedGaussian(*gaussian_head(output))


def bounded_mean_head(output: Tree) -> Gaussian:
    """A Gaussian around the tanh of the mean, with `log_std` kept above -5 (IQL)."""
    mean, log_std, _ = gaussian_head(output)
    return Gaussian(mean.tanh(), log_std.clamp(min=-5.0))


def categorical_head(size: int) -> Callable[[Tree], Categorical]:
    """Read the logits of `size` actions."""

    def head(logits: Tree) -> Categorical:
        if not isinstance(logits, Tensor):
            raise InputError(
                f"the actor must return logits of shape [B, {size}], got a {type(logits).__name__}"
            )
        check_shape("the actor's logits", logits, logits.shape[:1], (size,))
        return Categorical(logits)

    return head


def head_for(actions: Actions) -> Callable[[Tree], Any]:
    """The head of an on-policy actor: the mapping's own, or else a Gaussian, or categorical choices."""
    if hasattr(actions, "head"):
        return actions.head  # type: ignore[no-any-return]
    if isinstance(actions, MultiDiscreteActions):
        return lambda logits: MultiCategorical(categorical_head(actions.size)(logits).logits, actions.counts)
    return gaussian_head if isinstance(actions, BoxActions) else categorical_head(actions.size)


def target_action(policy: Policy, state: TrainState, next_obs: Tree, key: Tensor) -> tuple[Tensor, float]:
    """A next-action rule: the target actor's choice (DDPG)."""
    return policy.of(policy.learner.target(state), next_obs).mode(), 0.0


@declare(
    target_noise=Setting(0.2, help="the deviation of target smoothing noise, in half-ranges"),
    target_noise_clip=Setting(0.5, help="the largest target smoothing noise, in half-ranges"),
)
def smoothed_target_action(
    policy: Policy, state: TrainState, next_obs: Tree, key: Tensor
) -> tuple[Tensor, float]:
    """A next-action rule: the target actor's choice plus clipped noise (TD3)."""
    action, _ = target_action(policy, state, next_obs, key)
    return smooth_action(
        action, key, state.settings["target_noise"], state.settings["target_noise_clip"]
    ), 0.0
