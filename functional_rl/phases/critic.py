"""The critic phase: an ensemble of action values regresses on a shared target."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl.errors import InputError
from functional_rl.nets import Ensemble
from functional_rl.ops import fold_steps, minimum, mse, td_target
from functional_rl.ops.reductions import RandomSubset, Reduction
from functional_rl.phases.learner import Learner, Phase, loss_and_metrics
from functional_rl.phases.policies import NextAction, Policy
from functional_rl.settings import Setting, declare
from functional_rl.spaces import check_shape
from functional_rl.tree import Index, Tree
from functional_rl.types import TrainState, Transition, Variables, present

# Like every loss that can be swapped, it may return `(loss, metrics)`.
CriticLoss = Callable[[Tensor, Tensor], Any]
Target = Callable[[TrainState, Transition, Tensor], Tensor]
# (state, the critics' variables, batch, key) -> a number to add to the loss.
Penalty = Callable[[TrainState, Variables, Transition, Tensor], Any]

GAMMA = Setting(0.99, high=1.0, help="the discount per environment step")
TRACE_DECAY = Setting(0.65, high=1.0, help="how far targets follow later rewards, from 0 to 1")


def action_values(
    critics: Learner,
    variables: Variables,
    obs: Tree,
    action: Tensor,
    key: Tensor | None,
    members: Index | None = None,
) -> Tensor:
    """Values of shape [N, B], with stored statistics and dropout on. Only `members` run, if given."""
    chosen = variables if members is None else tree.take(variables, members)
    return per_row(critics, critics.network.apply(chosen, obs, action, key=key), len(action))


def per_row(critics: Learner, output: Tree, rows: int) -> Tensor:
    """Check an ensemble's output, and read [N, B, 1] as [N, B]."""
    if not isinstance(critics.network, Ensemble):
        raise InputError(
            f"the {critics.name} must be an ensemble; use frl.ensemble(network, 1) for one member"
        )
    if not isinstance(output, Tensor) or output.ndim not in (2, 3) or output.shape[1] != rows:
        got = list(output.shape[1:]) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a {critics.name} must return a tensor of shape [{rows}] or [{rows}, 1], got {got}")
    return output.squeeze(2) if output.ndim == 3 else output


def state_values(output: Tree) -> Tensor:
    """Check a state-value network's output, and read [B, 1] as [B]."""
    if not isinstance(output, Tensor) or output.ndim == 0 or output.shape[1:] not in ((), (1,)):
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a value network must return a tensor of shape [B] or [B, 1], got {got}")
    return output.flatten()


def mean_value(critics: Learner) -> Callable[[TrainState, Tree, Tensor], Tensor]:
    """The online critics' estimate, `(state, obs, action) -> [B]`, averaged over members and quantiles."""

    def value(state: TrainState, obs: Tree, action: Tensor) -> Tensor:
        values = action_values(critics, state.variables[critics.name], obs, action, None).mean(0)
        return values.mean(1) if values.ndim == 2 else values

    return value


def with_bonus(value: Tensor, bonus: Tensor | float) -> Tensor:
    """Add a next-action rule's bonus to values, [B], or to atoms, [B, M]."""
    if not isinstance(bonus, Tensor):
        return value + bonus if bonus else value
    check_shape("a next-action rule's bonus", bonus, value.shape[:1])
    return value + (bonus.unsqueeze(1) if value.ndim == 2 else bonus)


def reduced_value(
    critics: Learner, variables: Variables, obs: Tree, action: Tensor, key: Tensor, reduction: Reduction
) -> Tensor:
    """Reduce the members' values to one per row. A random subset is drawn before the forward pass."""
    dropout_key, reduction_key = random.split(key)
    members = None
    if isinstance(reduction, RandomSubset):
        members = reduction.draw(reduction_key, tree.leading_size(variables, "the critics' variables"))
        reduction, reduction_key = reduction.reduce, random.fold_in(reduction_key, 0)
    value = reduction(action_values(critics, variables, obs, action, dropout_key, members), reduction_key)
    if value.shape[:1] != action.shape[:1]:
        raise InputError(
            f"a reduction must turn [N, {len(action)}] into [{len(action)}], got {list(value.shape)}"
        )
    return value


@declare(gamma=GAMMA)
def backup(state: TrainState, batch: Transition, next_value: Tensor) -> Tensor:
    """The TD target of a batch of one-step or n-step transitions, for `next_value` of [B, ...]."""
    reward, discount = batch.reward, state.settings["gamma"].expand_as(batch.reward)
    if present(batch.later_rewards):
        reward, discount = fold_steps(reward, batch.later_rewards, batch.steps, state.settings["gamma"])
    if next_value.ndim == 2:
        return tree.vmap(td_target, (None, None, 1, None))(reward, batch.terminated, next_value, discount).T
    return td_target(reward, batch.terminated, next_value, discount)


def bootstrap(
    critics: Learner, policy: Policy, next_action: NextAction, reduction: Reduction = minimum
) -> Target:
    """A critic target: the reward, plus the target critics' discounted value of the next action."""

    @declare(backup, next_action, reduction)
    def target(state: TrainState, batch: Transition, key: Tensor) -> Tensor:
        action_key, value_key = random.split(key)
        action, bonus = next_action(policy, state, batch.next_obs, action_key)
        value = reduced_value(critics, critics.target(state), batch.next_obs, action, value_key, reduction)
        return backup(state, batch, with_bonus(value, bonus))

    return target


def regression(
    loss: CriticLoss, predictions: Tensor, targets: Tensor, weight: Tree = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """Sum `loss` over members and average it over rows, by `weight`. Both tensors lead with [N, B].

    The second result holds the mean of each metric that the loss returns.
    """
    losses, metrics = loss_and_metrics(loss, tree.vmap(loss)(predictions, targets))
    means = {name: x.mean() for name, x in metrics.items()}
    if losses.shape == predictions.shape[:2]:
        return (losses * weight if present(weight) else losses).mean(1).sum(), means
    if losses.ndim == 1 and not present(weight):
        return losses.sum(), means
    raise InputError(
        f"a critic loss must return one value per row, [{predictions.shape[1]}], got {list(losses.shape[1:])}"
    )


def critic_update(
    critics: Learner, target: Target, loss: CriticLoss = mse, penalty: Penalty | None = None
) -> Phase:
    """A phase: one gradient step of every critic towards `target`.

    `loss(prediction, target)` sees one member and returns a value per row.
    """

    @declare(target, loss, penalty, metrics=("critic_loss", "q"))
    def phase(state: TrainState, batch: Transition, key: Tensor) -> TrainState:
        target_key, dropout_key, penalty_key = random.split(key, 3)
        wanted = target(state, batch, target_key).detach()

        def critic_loss(variables: Variables) -> tuple[Tensor, Variables, dict[str, Tensor]]:
            output, updated = critics.network.apply_train(variables, batch.obs, batch.action, key=dropout_key)
            values = per_row(critics, output, len(wanted))
            total, metrics = regression(loss, values, wanted.expand(len(values), *wanted.shape), batch.weight)
            if penalty is not None:
                extra, more = loss_and_metrics(penalty, penalty(state, variables, batch, penalty_key))
                total, metrics = total + extra, metrics | {name: x.mean() for name, x in more.items()}
            return total, updated, {"critic_loss": total, "q": values.mean(), **metrics}

        return critics.descend(state, critic_loss)

    return phase


def td_error(critics: Learner, target: Target) -> Target:
    """The priority of each row: its absolute TD error, averaged over the critics."""

    def error(state: TrainState, batch: Transition, key: Tensor) -> Tensor:
        target_key, dropout_key = random.split(key)
        wanted = target(state, batch, target_key)
        values = action_values(critics, state.variables[critics.name], batch.obs, batch.action, dropout_key)
        if wanted.ndim == 2:
            values, wanted = values.mean(2), wanted.mean(1)
        return torch.abs(values - wanted).mean(0)

    return error
