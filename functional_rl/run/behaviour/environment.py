"""Records what an environment shows and pays, from a fixed seed under fixed actions."""

import contextlib
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from functional_rl import pure, random, tree
from functional_rl.envs import Environments
from functional_rl.envs.buffers import Array
from functional_rl.envs.masks import allowed_action
from functional_rl.envs.sources import EnvSource
from functional_rl.pure import worlds
from functional_rl.run.behaviour import child, numbers
from functional_rl.run.outline import Outline
from functional_rl.spaces import MASK, Observations, actions_of, bounds_of, torch_dtype

_STEPS, _SECONDS_TO_PLAY, _SECONDS_IN_ALL = 200, 2.0, 20.0
# A pure environment steps slowly before it is compiled, but many copies cost no more than one.
_PURE_STEPS, _PURE_COPIES = 20, 64
# Far from the seeds that runs use.
_SEED = 2**15 - 2
_SERIES = {
    "observations": "shows other observations",
    "rewards": "pays other rewards",
    "ends": "ends its episodes elsewhere",
}
_TOLERANCE, _ROUNDING = 1e-4, 1e-7
# Another processor's rounding can grow along an episode, but not so soon, nor so fast in one step.
_EXACT_STEPS, _FASTEST_GROWTH = 10, 100


def record(
    source: EnvSource, spaces: tuple[Space[Any], Space[Any]], outline: Outline, *, plays: bool
) -> dict[str, Any]:
    """Unless it `plays`, only what the environment declares."""
    limit = source.max_steps if isinstance(source, pure.Env) else outline.time_limit
    found: dict[str, Any] = {"spaces": _described(*spaces), "time_limit": limit and int(limit)}
    if not plays:
        return found | ({"outline": outline.text} if outline.is_stock else {})
    if isinstance(source, pure.Env):
        first = again = _series(list(_rows(_pure_steps(source))))
    else:
        # Two copies in one process, which shows whether a copy depends on those before it.
        both = ([play, *row] for play in range(2) for row in _rows(_steps(source)))
        rows = child.gathered(both, _SECONDS_IN_ALL)
        first, again = (_series([row for own, *row in rows if own == play]) for play in range(2))
    return found | first | {"repeats": bool(again["actions"]) and _first_difference(first, again) is None}


def difference(old: Mapping[str, Any], new: Mapping[str, Any], *, playing: bool) -> str | None:
    """What the environment does otherwise. Without `playing`, only its spaces count."""
    if old["spaces"] != new["spaces"]:
        return "has other spaces"
    if not playing:
        return None
    if old["time_limit"] != new["time_limit"]:
        return f"has the time limit {new['time_limit']}, where it had {old['time_limit']}"
    if "outline" in old and "outline" in new and old["outline"] != new["outline"]:
        return "has other arguments or wrappers"
    if not (old.get("repeats") or new.get("repeats")) or not (found := _first_difference(old, new)):
        return None
    step, series = found
    # Rare chance can let two plays agree by luck.
    is_certain = step < _EXACT_STEPS or (old["repeats"] and new["repeats"])
    return _SERIES[series] if is_certain else None


def _first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[int, str] | None:
    if "actions" not in old or "actions" not in new:
        return None
    errors = {name: _errors(old[name], new[name]) for name in ("actions", *_SERIES)}
    worst = np.max([errors[name] for name in _SERIES], 0)
    for step in np.flatnonzero((worst > _TOLERANCE) | (errors["actions"] > _TOLERANCE))[:1]:
        has_drifted = step >= _EXACT_STEPS and worst[:step].max() > max(
            _ROUNDING, worst[step] / _FASTEST_GROWTH
        )
        # Another release of Gymnasium may draw other actions.
        if not has_drifted and errors["actions"][step] <= _TOLERANCE:
            return int(step), max(_SERIES, key=lambda name: errors[name][step])
    return None


def _errors(old: str, new: str) -> Array:
    """For each step that both have, as a share of the series' usual size."""
    was, now = numbers.from_text(old), numbers.from_text(new)
    was, now = was[: len(now)], now[: len(was)]
    sizes = np.maximum(np.abs(was), np.abs(now))
    errors: Array = np.abs(was - now) / (sizes + np.median(sizes if len(sizes) else 0) + 1e-6)
    return errors


def _described(observations: Space[Any], actions: Space[Any]) -> str:
    parts = [*tree.leaves(Observations(observations).map(lambda part: part)), actions]
    bounds = np.arcsinh(numbers.flat([np.clip(x, -1e30, 1e30) for x in bounds_of(actions)]))
    return f"{' '.join(str(list(x.shape or ())) for x in parts)} {numbers.projection(bounds):.5g}"


def _rows(steps: Iterator[tuple[Any, ...]]) -> Iterator[list[float]]:
    """A number for each series and step. A failure ends them; the run will report it, if it meets it."""
    with contextlib.suppress(Exception):
        for step in steps:
            yield [numbers.projection(numbers.flat(part)) for part in step]


def _series(rows: list[list[float]]) -> dict[str, str]:
    names = ("actions", *_SERIES)
    return {name: numbers.to_text(row[column] for row in rows) for column, name in enumerate(names)}


def _steps(source: EnvSource) -> Iterator[tuple[Any, ...]]:
    with Environments(source, [_SEED]) as envs:
        space, count = envs.action_space, envs.shape[1]
        has_mask = MASK in getattr(envs.observation_space, "spaces", ())
        drawn = actions_of(space).sample(random.key(0), _STEPS * count).to(torch_dtype(space))
        obs, generator, deadline = envs.reset(), np.random.default_rng(0), time.monotonic() + _SECONDS_TO_PLAY
        yield (), obs, (), ()
        for any_action in drawn.unflatten(0, (_STEPS, 1, count)).numpy():
            action = _allowed(envs, obs, generator) if has_mask else any_action
            out = envs.step(action)
            obs = out.obs
            yield action, (out.next_obs, obs), out.reward, (out.terminated, out.truncated)
            if time.monotonic() > deadline:
                return


def _allowed(envs: Environments, leaves: list[Array], generator: np.random.Generator) -> Array:
    one = types.SimpleNamespace(action_space=envs.action_space)
    obs = tree.map(torch.Tensor.numpy, envs.as_tree(leaves, torch.device("cpu")))
    return np.array([[allowed_action(one, tree.take(obs, (0, i)), generator) for i in range(envs.shape[1])]])


def _pure_steps(env: pure.Env) -> Iterator[tuple[Any, ...]]:
    actions, keys = actions_of(env.action_space), random.split(random.key(_SEED), _PURE_COPIES)[None]
    world = worlds.begun(env, keys, worlds.constants(env, [{}], keys.device))
    yield (), world.episodes.obs, (), ()
    drawn = actions.sample(random.key(0), _PURE_STEPS * _PURE_COPIES).to(torch_dtype(env.action_space))
    for step, action in enumerate(drawn.unflatten(0, (_PURE_STEPS, 1, _PURE_COPIES))):
        world, out = worlds.advanced(env, world, action, torch.tensor([step]))
        yield action, out.next_obs, out.reward, (out.terminated, out.truncated)
