"""Checks a batch against its spaces, and converts it to what phases work on."""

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
    return batch


def encoded(batch: Batch, observations: Observations, actions: Actions) -> Batch:
    """Convert rows, [B], to float32 network inputs and to the policy's action units."""
    batch = tree.map(
        lambda x: x.float() if x.is_floating_point() else x,
        batch._replace(action=actions.from_env(batch.action)),
    )
    return batch._replace(
        obs=observations.encode(batch.obs),
        next_obs=observations.encode(batch.next_obs),
        reward=batch.reward.float(),
        terminated=batch.terminated.bool(),
    )
