"""Calls an environment's `compute_reward`, and checks that it gives what the environment paid."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_rl import tree
from functional_rl._base.errors import InputError

_TRIALS = 8
_NUDGES = 16


class Rewards:
    """Calls `compute_reward` on whole batches, unless its first answers show that it takes single rows."""

    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute, self._takes_batches, self._trials = compute, True, _TRIALS

    def __call__(self, achieved: Any, goals: Any) -> NDArray[Any]:
        count, together = len(tree.leaves(goals)[0]), None
        if self._takes_batches:
            with contextlib.suppress(Exception):
                together = np.asarray(
                    self._compute(achieved, goals, np.array([{}] * count)), np.float32
                ).reshape(count)
        if together is not None and not self._trials:
            return together
        try:
            apart = np.array(
                [self._compute(*tree.take((achieved, goals), i), {}) for i in range(count)], np.float32
            )
        except Exception:
            if together is None:
                raise
            apart = together
        if together is not None and np.allclose(together, apart.reshape(count), 1e-5, 1e-6):
            self._trials -= 1
            return together
        self._takes_batches = False
        return apart.reshape(count)


def computed(rewards: Rewards, achieved: Any, goals: Any) -> NDArray[Any]:
    try:
        return rewards(achieved, goals)
    except Exception as error:
        raise InputError(f"her calls compute_reward with an empty info, which raised {error!r}") from error


def agrees(paid: Any, found: Any) -> Any:
    return abs(paid - found) <= 1e-6 + 1e-4 * abs(paid)


def check_step(compute_reward: Callable[..., Any], paid: float, achieved: Any, *goals: Any) -> None:
    """Refuse one step's reward unless `compute_reward` gives it for one of the `goals`, up to rounding."""

    def reward_of(*pair: Any) -> float:
        batch = tree.map(lambda x: np.asarray(x)[None], pair)
        return float(computed(Rewards(compute_reward), *batch)[0])

    # What is not finite is a fault of another kind, which the run reports.
    if not all(np.isfinite(x).all() for x in tree.leaves((paid, achieved, goals))):
        return
    for goal in goals:
        if agrees(paid, reward_of(achieved, goal)):
            return
        nearby = np.array([reward_of(x, goal) for x in _before_rounding(achieved, goal)])
        # Rounding moves a smooth reward a little, and may carry a sparse one over its threshold.
        is_smooth = np.ptp(nearby) <= 1e-2 * max(1, abs(paid))
        if agrees(paid, nearby).any() or (is_smooth and nearby.min() <= paid <= nearby.max()):
            return
    raise InputError(
        f"a step paid {paid:g}, but compute_reward gives {reward_of(achieved, goals[0]):g} for its goals, so "
        "her would mix two kinds of reward. It must depend on the goals alone, not on info or on the "
        "episode, and a wrapper that changes rewards needs a compute_reward that changes them alike"
    )


def _before_rounding(achieved: Any, goal: Any) -> Iterator[Any]:
    """Where `achieved` may have been in relation to `goal`, before both were stored as float32."""
    generator = np.random.default_rng(0)

    def nudged(attempt: int, own: Any, wanted: Any) -> Any:
        own = np.asarray(own)
        if own.dtype.kind != "f":
            return own
        # Away from the goal, towards it, and then in any direction. Entries that meet it stay.
        signs = (1, -1)[attempt] if attempt < 2 else generator.choice([-1, 1], own.shape)
        gap = np.spacing(np.maximum(abs(own), np.abs(wanted)).astype(np.float32))
        return (own + 2 * gap * signs * np.sign(own - wanted)).astype(own.dtype)

    for attempt in range(_NUDGES):
        yield tree.map(functools.partial(nudged, attempt), achieved, goal)
