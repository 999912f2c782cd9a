"""Checks a batch against its spaces, and converts it to what phases work on."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Rollout, Transition, present
from functional_rl.spaces import Actions, Observations, check_shape

Batch = TypeVar("Batch", Transition, Rollout)


def checked(
    batch: Batch,
    kind: type[Batch],
    observations: Observations,
    actions: Actions,
    updates: int | None,
    steps: int = 0,
) -> Batch:
    """Return the batch as tensors. It must lead with two axes, the first of `updates`, and any `steps`."""
    if not isinstance(batch, kind):
        raise InputError(f"this agent learns from a frl.{kind.__name__}, got a {type(batch).__name__}")
    batch = tree.map(torch.as_tensor, batch)
    leading = batch.reward.shape
    if steps and (len(leading) != 3 or 0 in leading or leading[::2] != (updates, steps)):
        raise InputError(
            f"this agent replays sequences: reward must have shape [{updates}, B, {steps}], got "
            f"{list(leading)}"
        )
    if not steps and (len(leading) != 2 or 0 in leading or updates not in (None, leading[0])):
        wanted = "[T, N]" if updates is None else f"[updates_per_call, B] = [{updates}, B]"
        raise InputError(f"reward must have shape {wanted}, got {list(leading)}")
    observations.check("obs", batch.obs, leading)
    observations.check("next_obs", batch.next_obs, leading)
    check_shape("action", batch.action, leading, actions.shape)
    check_shape("terminated", batch.terminated, leading)
    for name in ("truncated", "weight", "steps", "valid"):
        if present(getattr(batch, name, ())):
            check_shape(name, getattr(batch, name), leading)
    if isinstance(batch, Transition) and present(batch.later_rewards) != present(batch.steps):
        raise InputError("an n-step batch needs both later_rewards and steps")
    _check_signal_shapes(batch)
    return batch


def _check_signal_shapes(batch: Transition | Rollout) -> None:
    if not present(batch.signals):
        return
    if not isinstance(batch.signals, dict):
        raise InputError(f"signals must be a dict of tensors by name, got a {type(batch.signals).__name__}")
    for name, signal in batch.signals.items():
        check_shape(f"the signal {name}", signal, batch.reward.shape)
    if isinstance(batch, Transition) and present(batch.later_rewards):
        for name in batch.signals:
            if name not in batch.later_signals:
                raise InputError(f"an n-step batch needs the later_signals of {name}, as of its rewards")
            check_shape(f"the later_signals of {name}", batch.later_signals[name], batch.later_rewards.shape)


def require_signals(batch: object, names: Sequence[str]) -> None:
    """Refuse a batch that lacks a signal. One of another kind is left to `checked`."""
    if not isinstance(batch, Transition | Rollout):
        return
    for name in names:
        if not isinstance(batch.signals, dict) or name not in batch.signals:
            raise InputError(
                f"this agent reads the signal {name!r}, which the batch lacks. Give it "
                f"signals={{{name!r}: ...}}, with a number for each reward"
            )


def encoded(batch: Batch, observations: Observations, actions: Actions) -> Batch:
    """Convert rows, [B], to float32 network inputs and to the policy's action units."""
    batch = tree.map(
        lambda x: x.float() if x.is_floating_point() else x,
        batch._replace(action=actions.from_env(batch.action)),
    )
    if isinstance(batch, Transition):
        batch = batch._replace(later_signals=tree.map(torch.Tensor.float, batch.later_signals))
    return batch._replace(
        signals=tree.map(torch.Tensor.float, batch.signals),
        obs=observations.encode(batch.obs),
        next_obs=observations.encode(batch.next_obs),
        reward=batch.reward.float(),
        terminated=batch.terminated.bool(),
    )
