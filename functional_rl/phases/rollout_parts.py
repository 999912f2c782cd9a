"""What a rollout passes through before it is scored: checks, and the parts that an agent was given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Rollout, present
from functional_rl.core.state import TrainState
from functional_rl.phases.batches import encoded
from functional_rl.spaces import Actions, Observations, check_shape
from functional_rl.tree import Tree

# (state, rollout, key) -> (state, rollout). The rollout is whole, and as networks see it.
RolloutPart = Callable[[TrainState, Rollout, Tensor], tuple[TrainState, Rollout]]


class Seen(NamedTuple):
    """Observations that a part has made, and that are therefore encoded already."""

    obs: Tree


def as_seen(obs: Tree, observations: Observations) -> Tree:
    return obs.obs if isinstance(obs, Seen) else observations.encode(obs)


def as_rows(steps: tree.T) -> tree.T:
    return tree.map(lambda x: x.flatten(0, 1), steps)


def with_signals(rollout: Rollout, names: Sequence[str]) -> Rollout:
    """The rollout with these signals and no others."""
    given = rollout.signals if isinstance(rollout.signals, dict) else {}
    for name in names:
        if name not in given:
            raise InputError(f"this agent needs the signal {name!r}, but rollout.signals has {sorted(given)}")
        check_shape(f"the signal {name}", given[name], rollout.reward.shape)
    return rollout._replace(signals={name: given[name].float() for name in names} or ())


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


def through(parts: Sequence[RolloutPart], state: TrainState, rollout: Rollout) -> tuple[TrainState, Rollout]:
    """Run the parts one after another, each with its own key."""
    if not parts:
        return state, rollout
    next_key, *keys = random.split(state.key, len(parts) + 1)
    for part, key in zip(parts, keys, strict=True):
        result = part(state, rollout, key)
        if not isinstance(result, tuple) or [type(x) for x in result] != [type(state), Rollout]:
            raise InputError("a part in prepare must return (state, rollout)")
        _check_change(rollout, result[1])
        state, rollout = result
        rollout = cut_before_gaps(rollout)
    return state._replace(key=next_key), rollout


def _check_change(old: Rollout, new: Rollout) -> None:
    def shapes(value: Tree) -> Tree:
        return tree.map(lambda x: list(getattr(x, "shape", ())), value)

    for name in Rollout._fields:
        before, after = shapes(getattr(old, name)), shapes(getattr(new, name))
        if name != "signals" and before != after:
            raise InputError(f"a part in prepare changed the shape of {name} from {before} to {after}")
    if not isinstance(new.signals, dict) or not new.signals.keys() >= old.signals.keys():
        raise InputError("a part in prepare must keep the rollout's signals, as in {**rollout.signals, ...}")
    for name, signal in new.signals.items():
        check_shape(f"the signal {name}", signal, old.reward.shape)


def merged(stored: Rollout, before: Rollout, after: Rollout) -> Rollout:
    """What the parts left, but with the stored observations unless they were changed: bytes deal cheaply."""

    def observed(name: str) -> Tree:
        pairs = zip(tree.leaves(getattr(before, name)), tree.leaves(getattr(after, name)), strict=True)
        return getattr(stored, name) if all(old is new for old, new in pairs) else Seen(getattr(after, name))

    return after._replace(obs=observed("obs"), next_obs=observed("next_obs"))
