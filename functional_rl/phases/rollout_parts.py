"""What a rollout passes through before it is scored: checks, and the parts that an agent was given."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Rollout, present
from functional_rl.core.state import TrainState
from functional_rl.phases.batches import encoded, require_signals
from functional_rl.phases.preparing import Prepare, prepared
from functional_rl.spaces import Actions, Observations
from functional_rl.tree import Tree


class Seen(NamedTuple):
    """Observations that a part has made, and that are therefore encoded already."""

    obs: Tree


def as_seen(obs: Tree, observations: Observations) -> Tree:
    return obs.obs if isinstance(obs, Seen) else observations.encode(obs)


def as_rows(steps: tree.T) -> tree.T:
    return tree.map(lambda x: x.flatten(0, 1), steps)


def with_signals(rollout: Rollout, names: Sequence[str]) -> Rollout:
    """The rollout with these signals and no others."""
    require_signals(rollout, names)
    return rollout._replace(signals={name: rollout.signals[name].float() for name in names} or ())


def cut_before_gaps(rollout: Rollout) -> Rollout:
    """No return may reach across a step that is not valid, as a `Collector` gives for a lost observation."""
    if not present(rollout.valid):
        return rollout
    valid = rollout.valid.bool()
    is_last = torch.cat([valid[:-1] & ~valid[1:], torch.zeros_like(valid[:1])]) & ~rollout.terminated.bool()
    return rollout._replace(truncated=rollout.truncated.bool() | is_last)


def without_filler(rows: tree.T, valid: Tensor) -> tree.T:
    # Masking a row's loss does not keep its NaN or overflow out of the gradient, so a real row stands in.
    own = torch.arange(len(valid), device=valid.device)
    return tree.take(rows, torch.where(valid, own, valid.long().argmax()))


def encoded_steps(rollout: Rollout, observations: Observations, actions: Actions) -> Rollout:
    rows = encoded(as_rows(rollout), observations, actions)
    return tree.map(lambda x: x.unflatten(0, rollout.reward.shape), rows)


def tidied(rollout: Rollout) -> Rollout:
    """What spares a part its special cases: `valid` and `signals` are there, and filler is harmless."""
    terminated, truncated = rollout.terminated.bool(), rollout.truncated.bool()
    rollout = rollout._replace(terminated=terminated, truncated=truncated, signals=rollout.signals or {})
    if not present(rollout.valid):
        return rollout._replace(valid=torch.ones_like(terminated))
    valid = rollout.valid.bool()
    real = tree.map(lambda x: x.unflatten(0, valid.shape), without_filler(as_rows(rollout), valid.flatten()))
    reward, signals = tree.map(lambda x: torch.where(valid, x, 0.0), (rollout.reward, rollout.signals))
    return real._replace(
        reward=reward,
        terminated=terminated & valid,
        truncated=truncated | ~valid,
        valid=valid,
        signals=signals,
    )


def through(
    parts: Sequence[Prepare[Rollout]], state: TrainState, rollout: Rollout
) -> tuple[TrainState, Rollout]:
    """Run the parts one after another. A step that one of them marks as not valid cuts the returns."""
    for part in parts:
        state, changed = prepared([part], state, rollout)
        _check_change(rollout, changed)
        rollout = changed if changed.valid is rollout.valid else tidied(cut_before_gaps(changed))
    return state, rollout


def _check_change(old: Rollout, new: Rollout) -> None:
    if new.reward.shape != old.reward.shape or not present(new.valid):
        raise InputError(
            f"a prepare part must keep the rollout's {list(old.reward.shape)} steps and its valid. To leave "
            "a step out, set its valid to false"
        )
    if not isinstance(new.signals, dict) or not new.signals.keys() >= old.signals.keys():
        raise InputError("a prepare part must keep the rollout's signals, as in {**rollout.signals, ...}")


def merged(stored: Rollout, before: Rollout, after: Rollout) -> Rollout:
    """What the parts left, but with the stored observations unless they were changed: bytes deal cheaply."""

    def observed(name: str) -> Tree:
        pairs = zip(tree.leaves(getattr(before, name)), tree.leaves(getattr(after, name)), strict=True)
        return getattr(stored, name) if all(old is new for old, new in pairs) else Seen(getattr(after, name))

    return after._replace(obs=observed("obs"), next_obs=observed("next_obs"))
