"""Tries spare copies of an environment for a few steps, to find what would spoil a run.

Only what would corrupt the run is refused. The rest gets a warning.
"""

import contextlib
import json
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from functional_rl import tree
from functional_rl.envs import trials
from functional_rl.envs.groups import seeded_reset
from functional_rl.envs.records import generator_of
from functional_rl.envs.sources import EnvSource, make
from functional_rl.errors import InputError
from functional_rl.spaces import Observations, bounds_of

_STEPS, _STEPS_ON_RESUMING, _DEPTH = 5, 100, 4
_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "numpy.random": (np.random.get_state, np.random.set_state),
    "Python's random": (random.getstate, random.setstate),
    "torch's global random generator": (
        lambda: torch.get_rng_state().numpy(),
        lambda x: torch.set_rng_state(torch.from_numpy(x)),
    ),
}


@contextlib.contextmanager
def watching_global_generators() -> Iterator[list[str]]:
    """Leaves them as it found them, and then fills the list with the names of those that were used."""
    before, used = {name: read() for name, (read, _) in _GENERATORS.items()}, list[str]()
    try:
        yield used
    finally:
        for name, (read, write) in _GENERATORS.items():
            if _as_text(read()) != _as_text(before[name]):
                used.append(name)
                write(before[name])


def check(source: EnvSource, env: Any, *, is_evaluated: bool, is_made_twice: bool) -> None:
    """`env` is from the source. If it `is_made_twice` in a process, a second must be another object."""
    try:
        with watching_global_generators():
            twin = make(source)
    except Exception:  # It may allow one copy at a time, which is enough for some runs.
        with watching_global_generators():
            return _check_observations(
                env.observation_space, [x[0] for x in trials.episode(env, _STEPS, seed=0)]
            )
    if twin.unwrapped is env.unwrapped:
        if is_made_twice:
            raise InputError(SAME_OBJECT)
        return
    with contextlib.closing(twin):
        if isinstance(env, gym.vector.VectorEnv):
            return
        with watching_global_generators() as used:
            first = again = trials.episode(env, _STEPS, seed=0)
            other = trials.episode(twin, _STEPS, seed=0)
            with contextlib.suppress(trials.FailedError):  # It may forbid a reset in mid-episode.
                again = trials.episode(env, _STEPS, seed=0)
    _check_observations(env.observation_space, [step[0] for step in first])
    if used:
        _warn(
            f"draws from {used[0]}, which all its copies share. A seed may then not repeat a run, and "
            "members depend on each other; draw from self.np_random"
        )
    elif _differ(first, other):
        _warn(
            "plays two different episodes from one seed and the same actions, so no run will repeat; call "
            "super().reset(seed=seed), and draw random numbers from self.np_random"
        )
    elif is_evaluated and _differ(first, again):
        _warn(
            "remembers earlier episodes through reset(seed=...), as with one life for each episode. Its "
            "evaluations will not repeat the same episodes; name the whole game in eval_env (--eval-env)"
        )


SAME_OBJECT = "the factory returned the same environment twice; it must make a new one at each call"


def _warn(what: str) -> None:
    warnings.warn(f"the environment {what}", stacklevel=1)


def _differ(one: Any, other: Any) -> bool:
    left, right = tree.leaves(one), tree.leaves(other)
    return len(left) != len(right) or any(
        np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in zip(left, right, strict=True)
    )


def _check_observations(space: gym.Space[Any], seen: list[Any]) -> None:
    outside = []

    def look(leaf: Any, value: Any) -> None:
        if np.shape(value) != leaf.shape:
            raise InputError(
                f"the environment returned an observation of shape {np.shape(value)}, "
                f"but its space says {leaf.shape}"
            )
        (low, high), value = bounds_of(leaf), np.asarray(value, float)
        slack = 1e-5 * (1 + abs(value))
        if (wrong := np.isfinite(value) & ((value < low - slack) | (value > high + slack))).any():
            outside.append(f"{value[wrong].flat[0]:g}, outside its space {leaf!s:.80}")

    with np.errstate(invalid="ignore"):
        for obs in seen:
            Observations(space).map(look, obs)
    if outside:
        _warn(f"returned an observation with {outside[0]}")


def goal_steps(env: Any) -> tuple[Callable[..., Any], list[tuple[Any, ...]]]:
    """The environment's `compute_reward`, and some steps of an episode that it has left."""
    entries = getattr(getattr(env, "observation_space", None), "spaces", ())
    has_goals = isinstance(env, gym.Env) and {"achieved_goal", "desired_goal"} <= {*entries}
    if not has_goals or not env.has_wrapper_attr("compute_reward"):
        raise InputError(
            "her needs an ordinary environment with a method compute_reward, whose observation is a Dict "
            "with the entries achieved_goal and desired_goal"
        )
    with watching_global_generators():
        steps = trials.episode(env, _STEPS, seed=0)[1:]
        with contextlib.suppress(trials.FailedError):
            trials.called(env, "reset", 2, seed=1)
    return env.get_wrapper_attr("compute_reward"), steps


def why_resuming_differs(source: EnvSource) -> str | None:
    """What a later episode depends on besides `np_random` and the actions, which a record holds."""
    used: list[str] = []
    # Whatever stops the spare copies says nothing of the run's own.
    with watching_global_generators(), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        env, twin = (stack.enter_context(contextlib.closing(make(source))) for _ in range(2))
        if env.unwrapped is twin.unwrapped:
            return None
        with watching_global_generators() as used:
            trials.episode(env, _STEPS, seed=0)
            own = dict(_own_generators(env, "env", _DEPTH, {id(env.np_random)}))
            before = {name: _state_of(x) for name, x in own.items()}
            seeded_reset(twin, 0)
            generator_of(twin).state = generator_of(env).state
            differs = _differ(*(trials.episode(x, _STEPS_ON_RESUMING) for x in (env, twin)))
            if moved := [name for name, x in own.items() if _state_of(x) != before[name]]:
                return f"draws from a random generator of its own, {moved[0]}"
            if differs and not used:
                return "carries something over from one episode to the next, or has a hidden source of chance"
    return f"draws from {used[0]}" if used else None


def _own_generators(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, type | gym.Space | random.SystemRandom) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        yield name, value
    elif depth and type(value).__name__ != "module":
        for attribute, inner in list(getattr(value, "__dict__", {}).items()):
            is_wrapped = attribute == "env" and isinstance(value, gym.Wrapper)
            yield from _own_generators(
                inner, name if is_wrapped else f"{name}.{attribute}", depth - (not is_wrapped), seen
            )


def _state_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return _as_text(generator.bit_generator.state)
    return _as_text(
        generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False)
    )


def _as_text(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist)
