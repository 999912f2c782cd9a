"""Records what an environment shows and pays, from a fixed seed under fixed actions."""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from functional_rl import pure, random, tree
from functional_rl.envs import Batched, Environments
from functional_rl.envs.buffers import Array
from functional_rl.envs.masks import allowed_action
from functional_rl.envs.sources import EnvSource
from functional_rl.pure import worlds
from functional_rl.run.behaviour import numbers
from functional_rl.run.outline import Outline
from functional_rl.spaces import MASK, Observations, actions_of, bounds_of, torch_dtype

_STEPS = 200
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
    source: EnvSource, spaces: tuple[Space[Any], Space[Any]], outline: Outline, *, plays: bool, workers: bool
) -> dict[str, Any]:
    """Unless it `plays`, only what the environment declares."""
    limit = source.max_steps if isinstance(source, pure.Env) else outline.time_limit
    found: dict[str, Any] = {"spaces": _described(*spaces), "time_limit": limit and int(limit)}
    if not plays:
        return found | ({"outline": outline.text} if outline.is_stock else {})
    if isinstance(source, pure.Env):
        first = again = _gathered(_pure_steps(source))
    elif isinstance(source, Batched):
        # It may take long to make.
        first, again = _gathered(_steps(source, workers, 2), rounds=2)
    else:
        first, again = (_gathered(_steps(source, workers, 1)) for _ in range(2))
    return found | first | {"repeats": _first_difference(first, again) is None}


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


def _gathered(steps: Iterator[tuple[Any, ...]], rounds: int = 1) -> Any:
    """A number of each series for each step. A failure ends them; the run will report it, if it meets it."""
    rows = []
    with contextlib.suppress(Exception, SystemExit):
        for step in steps:
            rows.append([numbers.projection(numbers.flat(part)) for part in step])
    tables = [np.reshape(rows[i * (_STEPS + 1) :][: _STEPS + 1], (-1, 4)).T for i in range(rounds)]
    found = [dict(zip(("actions", *_SERIES), map(numbers.to_text, x), strict=True)) for x in tables]
    return found if rounds > 1 else found[0]


def _steps(source: EnvSource, workers: bool, rounds: int) -> Iterator[tuple[Any, ...]]:
    with Environments(source, [_SEED], workers=int(workers)) as envs:
        space, count = envs.action_space, envs.shape[1]
        names = Observations(envs.observation_space).map(lambda part: part)
        has_mask = isinstance(names, Mapping) and MASK in names
        drawn = actions_of(space).sample(random.key(0), _STEPS * count).to(torch_dtype(space))
        for _ in range(rounds):
            obs, generator = envs.reset(), np.random.default_rng(0)
            yield (), obs, (), ()
            for action in drawn.unflatten(0, (_STEPS, 1, count)).numpy():
                if has_mask:
                    action = _allowed(envs, obs, generator)
                out = envs.step(action)
                obs = out.obs
                yield action, (out.next_obs, obs), out.reward, (out.terminated, out.truncated)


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
