"""`prepare` parts, which change a batch before the update sees it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Transition, present
from functional_rl.core.state import TrainState
from functional_rl.phases.batches import Batch
from functional_rl.spaces import check_shape

# (state, batch, key) -> (state, batch). The batch is as networks see it.
Prepare = Callable[[TrainState, Batch, Tensor], tuple[TrainState, Batch]]


def check_parts(parts: Sequence[Prepare[Batch]]) -> None:
    """Refuse anything but a list of functions."""
    if not isinstance(parts, list | tuple) or not all(map(callable, parts)):
        raise InputError(
            f"prepare is a list of functions (state, batch, key) -> (state, batch), got {parts!r:.200}"
        )


def prepared(parts: Sequence[Prepare[Batch]], state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
    """Pass a batch through the parts in turn, each with its own key. No parts leave the key alone."""
    if not parts:
        return state, batch
    next_key, *keys = random.split(state.key, len(parts) + 1)
    for part, key in zip(parts, keys, strict=True):
        name = f"the prepare part {getattr(part, '__name__', type(part).__name__)}"
        result = part(state, batch, key)
        kinds = [type(x) for x in result] if isinstance(result, tuple) else []
        if kinds != [TrainState, type(batch)]:
            raise InputError(f"{name} must return (state, batch), got a {type(result).__name__}")
        state, changed = result
        _check_rows(name, batch, changed)
        if isinstance(batch, Transition) and present(changed.later_rewards):
            _check_later_steps(name, batch, changed)
            changed = _padded_with_zeros(changed)
        batch = changed
    return state._replace(key=next_key), batch


def _check_rows(name: str, before: Batch, after: Batch) -> None:
    """A bonus of [B, 1] would broadcast the rewards to [B, B]. A part may add or drop whole rows."""
    leading = after.action.shape[: before.reward.ndim]
    for field in ("reward", "terminated", "truncated", "weight", "steps", "valid", "signals"):
        for column in tree.leaves(getattr(after, field, ())):
            check_shape(f"the {field} from {name}", column, leading)
    for path, column in tree.named_leaves(after).items():
        if column.shape[: len(leading)] != leading:
            raise InputError(
                f"{name} returned actions that lead with {list(leading)}, but {path} has shape "
                f"{list(column.shape)}"
            )


def _check_later_steps(name: str, before: Transition, after: Transition) -> None:
    """An n-step row sums several rewards, so a change to the first alone would be a part of the bonus."""
    if after.reward is not before.reward and after.later_rewards is before.later_rewards:
        raise InputError(
            f"{name} changes the reward of an n-step row, but not its later_rewards, so only one step in "
            f"{after.later_rewards.shape[-1] + 1} would get the change. Change both, or train with n_step=1, "
            "as a bonus that reads observations must: a row lacks those between obs and next_obs"
        )
    for signal, later in (before.later_signals or {}).items():
        is_changed = signal in after.signals and after.signals[signal] is not before.signals[signal]
        if is_changed and signal in after.later_signals and after.later_signals[signal] is later:
            raise InputError(
                f"{name} changes the signal {signal} of an n-step row, but not its later_signals. Change "
                "both, or train with n_step=1"
            )


def _padded_with_zeros(batch: Transition) -> Transition:
    """A row that an episode's end cut short has no later steps to earn a bonus."""

    def padded(later: Tensor) -> Tensor:
        return torch.where(
            torch.arange(1, later.shape[-1] + 1, device=later.device) < batch.steps[..., None], later, 0.0
        )

    return batch._replace(
        later_rewards=padded(batch.later_rewards), later_signals=tree.map(padded, batch.later_signals)
    )
