"""Tries spare copies of an environment for a few steps, to find what would spoil a run.

What would corrupt the run is refused. What only keeps it from repeating gets a warning.
"""

import contextlib
import json
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.envs.checks import trials
from functional_rl.envs.host import streams
from functional_rl.envs.host.global_generators import GENERATORS
from functional_rl.envs.host.groups import seeded_reset
from functional_rl.envs.host.protocols import Steppable
from functional_rl.envs.host.records import generator_of
from functional_rl.envs.host.sources import SAME_OBJECT, EnvSource, make
from functional_rl.spaces import Observations
from functional_rl.tree import Tree

_STEPS, _STEPS_ON_RESUMING, _DEPTH = 5, 100, 4
_Generator = np.random.Generator | np.random.RandomState | random.Random


@contextlib.contextmanager
def watching_global_generators() -> Iterator[list[str]]:
    """Seeds them for the block, and leaves them as found. Then the list names those that were used."""
    used: list[str] = []
    with streams.constructing(0):
        before = [generator.get() for generator in GENERATORS]
        try:
            yield used
        finally:
            used.extend(x.name for x, state in zip(GENERATORS, before, strict=True) if x.get() != state)


def check(source: EnvSource, env: Any, *, is_evaluated: bool, is_made_twice: bool) -> None:
    """`env` is from the source. If it `is_made_twice` in a process, a second must be another object."""
    try:
        twin = _spare(source)
    except Exception:  # It may allow one copy at a time, which is enough for some runs.
        return _check_observations(env.observation_space, [step[0] for step in _seeded_episode(env)])
    if twin.unwrapped is env.unwrapped:
        if is_made_twice:
            raise InputError(SAME_OBJECT)
        return
    with streams.left_as_found(), contextlib.closing(twin):
        if isinstance(env, gym.vector.VectorEnv):
            return
        first = again = _seeded_episode(env)
        other = _seeded_episode(twin)
        with contextlib.suppress(trials.FailedError):  # It may forbid a reset in mid-episode.
            again = _seeded_episode(env)
    _check_observations(env.observation_space, [step[0] for step in first])
    if _differ(first, other):
        _warn(
            "plays two different episodes from one seed and the same actions, so no run will repeat; call "
            "super().reset(seed=seed), and draw random numbers from self.np_random"
        )
    elif is_evaluated and _differ(first, again):
        _warn(
            "remembers earlier episodes through reset(seed=...), so each evaluation plays other episodes; "
            "to compare them on the same ones, name a task that does not in eval_env (--eval-env)"
        )


def _seeded_episode(env: Steppable) -> list[tuple[Tree, ...]]:
    with watching_global_generators():
        return trials.episode(env, _STEPS, seed=0)


def _warn(what: str) -> None:
    warnings.warn(f"the environment {what}", stacklevel=1)


def _differ(one: Tree, other: Tree) -> bool:
    left, right = tree.leaves(one), tree.leaves(other)
    return len(left) != len(right) or any(
        np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in zip(left, right, strict=True)
    )


def _check_observations(space: gym.Space[object], seen: list[Tree]) -> None:
    def look(leaf: Any, value: Any) -> None:
        if np.shape(value) != leaf.shape:
            raise InputError(
                f"the environment returned an observation of shape {np.shape(value)}, "
                f"but its space says {leaf.shape}"
            )

    for obs in seen:
        Observations(space).map(look, obs)


def goal_steps(env: Any) -> tuple[Callable[..., Any], list[tuple[Tree, ...]]]:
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
    """What a later episode depends on besides what a record holds: `np_random`, its stream and actions."""
    # Whatever stops the spare copies says nothing of the run's own.
    with streams.left_as_found(), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        env, twin = (stack.enter_context(contextlib.closing(_spare(source))) for _ in range(2))
        if env.unwrapped is twin.unwrapped:
            return None
        _seeded_episode(env)
        known = {id(env.np_random), id(random.random.__self__), id(np.random.normal.__self__)}  # type: ignore[attr-defined]
        own = dict(_own_generators(env, "env", _DEPTH, known))
        before = {name: _state_of(x) for name, x in own.items()}
        with watching_global_generators():
            seeded_reset(twin, 0)
        generator_of(twin).state = generator_of(env).state
        later = []
        for each in (env, twin):
            with streams.constructing(1):
                later.append(trials.episode(each, _STEPS_ON_RESUMING))
        moved = [name for name, x in own.items() if _state_of(x) != before[name]]
        if moved:
            return f"draws from a random generator of its own, {moved[0]}"
        if _differ(*later):
            return "carries something over from one episode to the next, or has a hidden source of chance"
    return None


def _spare(source: EnvSource) -> Any:
    with watching_global_generators():
        return make(source)


def _own_generators(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, _Generator]]:
    if id(value) in seen or isinstance(value, type | gym.Space | random.SystemRandom) or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, _Generator):
        yield name, value
    elif depth and type(value).__name__ != "module":
        for attribute, inner in list(getattr(value, "__dict__", {}).items()):
            is_wrapped = attribute == "env" and isinstance(value, gym.Wrapper)
            yield from _own_generators(
                inner, name if is_wrapped else f"{name}.{attribute}", depth - (not is_wrapped), seen
            )


def _state_of(generator: _Generator) -> str:
    if isinstance(generator, np.random.Generator):
        return _as_text(generator.bit_generator.state)
    return _as_text(
        generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False)
    )


def _as_text(state: Tree) -> str:
    return json.dumps(state, default=np.ndarray.tolist)
