"""Records what an environment shows and pays, from a fixed seed under fixed actions."""

import contextlib
import time
import types
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import Space

from functional_rl import random, tree
from functional_rl.envs import Environments, pure
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.masks import allowed_action
from functional_rl.envs.host.sources import EnvSource
from functional_rl.envs.pure import worlds
from functional_rl.run.behaviour import child, numbers
from functional_rl.run.outline import Outline
from functional_rl.run.store.folder import Json
from functional_rl.spaces import MASK, Observations, actions_of, bounds_of, torch_dtype
from functional_rl.tree import Tree

# It plays on until an episode has ended, since many tasks pay only there.
_FEWEST_STEPS, _MOST_STEPS = 200, 1000
_SECONDS_TO_MAKE, _SECONDS_TO_PLAY = 20.0, 2.0
_ANOTHER_DAY = 90_061.0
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
    source: EnvSource, spaces: tuple[Space[object], Space[object]], outline: Outline, *, plays: bool
) -> Json:
    """Unless it `plays`, only what the environment declares."""
    limit = source.max_steps if isinstance(source, pure.Env) else outline.time_limit
    found: Json = {"spaces": _described(*spaces), "time_limit": limit and int(limit)}
    found |= {"outline": outline.text} if outline.is_stock else {}
    if not plays:
        return found
    if isinstance(source, pure.Env):
        first = again = list(_rows(_pure_steps(source)))
    else:
        first = _played(source, is_second=False)
        again = _played(source, is_second=True) if len(first) > 1 else []
    one, other = _series(first), _series(again)
    repeats = [name for name in _SERIES if again and not _first_difference(one, other, [name])]
    return found | one | {"repeats": repeats}


def _played(source: EnvSource, *, is_second: bool) -> list[list[float]]:
    def rows() -> Iterator[list[float]]:
        if is_second:
            # What depends on the clock, or on the copies made before it, must not seem to repeat.
            clock = time.time
            time.time = lambda: clock() + _ANOTHER_DAY
            Environments(source, [_SEED]).close()
        with Environments(source, [_SEED]) as envs:
            yield []
            yield from _rows(_steps(envs))

    return child.gathered(rows(), _SECONDS_TO_MAKE, _SECONDS_TO_PLAY)[1:]


def difference(old: Json, new: Json, *, playing: bool) -> str | None:
    """What the environment does otherwise. Without `playing`, only its spaces count."""
    if old["spaces"] != new["spaces"]:
        return "has other spaces"
    if not playing:
        return None
    if old["time_limit"] != new["time_limit"]:
        return f"has the time limit {new['time_limit']}, where it had {old['time_limit']}"
    is_played = "actions" in old and "actions" in new
    if not is_played:
        is_other = "outline" in old and old["outline"] != new.get("outline")
        return "has other arguments or wrappers" if is_other else None
    found = _first_difference(old, new, [name for name in old["repeats"] if name in new["repeats"]])
    if not found:
        # Rare chance can let two plays agree by luck, so a series that repeated only once counts less far.
        found = _first_difference(old, new, sorted({*old["repeats"], *new["repeats"]}))
        found = found if found and found[0] < _EXACT_STEPS else None
    return found and _SERIES[found[1]]


def _first_difference(old: Json, new: Json, names: list[str]) -> tuple[int, str] | None:
    errors = {name: _errors(old[name], new[name]) for name in ("actions", *_SERIES)}
    is_apart = np.any([errors[name] > _TOLERANCE for name in ("actions", *names)], 0)
    # Another release of Gymnasium may draw other actions.
    if not is_apart.any() or errors["actions"][is_apart.argmax()] > _TOLERANCE:
        return None
    step = int(is_apart.argmax())
    name = max(names, key=lambda name: errors[name][step])
    before = max(errors[name][:step].max(initial=0) for name in names)
    has_drifted = step >= _EXACT_STEPS and before > max(_ROUNDING, errors[name][step] / _FASTEST_GROWTH)
    return None if has_drifted else (step, name)


def _errors(old: str, new: str) -> Array:
    """For each step that both have, as a share of the series' usual size."""
    was, now = numbers.from_text(old), numbers.from_text(new)
    was, now = was[: len(now)], now[: len(was)]
    sizes = np.maximum(np.abs(was), np.abs(now))
    errors: Array = np.abs(was - now) / (sizes + np.median(sizes if len(sizes) else 0) + 1e-6)
    return errors


def _described(observations: Space[object], actions: Space[object]) -> str:
    parts = [*tree.leaves(Observations(observations).map(lambda part: part)), actions]
    bounds = np.arcsinh(numbers.flat([np.clip(x, -1e30, 1e30) for x in bounds_of(actions)]))
    return f"{' '.join(str(list(x.shape or ())) for x in parts)} {numbers.projection(bounds):.5g}"


def _rows(steps: Iterator[tuple[Tree, ...]]) -> Iterator[list[float]]:
    """A number for each series and step. A failure ends them; the run will report it, if it meets it."""
    with contextlib.suppress(Exception):
        for step in steps:
            yield [numbers.projection(numbers.flat(part)) for part in step]


def _series(rows: list[list[float]]) -> dict[str, str]:
    names = ("actions", *_SERIES)
    return {name: numbers.to_text(row[column] for row in rows) for column, name in enumerate(names)}


def _steps(envs: Environments) -> Iterator[tuple[Tree, ...]]:
    space, count = envs.action_space, envs.shape[1]
    has_mask = MASK in getattr(envs.observation_space, "spaces", ())
    drawn = actions_of(space).sample(random.key(0), _FEWEST_STEPS * count).to(torch_dtype(space))
    actions = drawn.unflatten(0, (_FEWEST_STEPS, 1, count)).numpy()
    obs, generator, deadline = envs.reset(), np.random.default_rng(0), time.monotonic() + _SECONDS_TO_PLAY
    yield (), obs, (), ()
    has_ended = False
    for step in range(_MOST_STEPS):
        if (has_ended and step >= _FEWEST_STEPS) or time.monotonic() > deadline:
            return
        action = _allowed(envs, obs, generator) if has_mask else actions[step % _FEWEST_STEPS]
        out = envs.step(action)
        obs, has_ended = out.obs, has_ended or bool(out.terminated.any() or out.truncated.any())
        yield action, (out.next_obs, obs), out.reward, (out.terminated, out.truncated)


def _allowed(envs: Environments, leaves: list[Array], generator: np.random.Generator) -> Array:
    one = types.SimpleNamespace(action_space=envs.action_space)
    obs = tree.map(torch.Tensor.numpy, envs.as_tree(leaves, torch.device("cpu")))
    return np.array([[allowed_action(one, tree.take(obs, (0, i)), generator) for i in range(envs.shape[1])]])


def _pure_steps(env: pure.Env) -> Iterator[tuple[Tree, ...]]:
    actions, keys = actions_of(env.action_space), random.split(random.key(_SEED), _PURE_COPIES)[None]
    world = worlds.reset_all(env, keys, worlds.constants(env, [{}], keys.device))
    yield (), world.episodes.obs, (), ()
    drawn = actions.sample(random.key(0), _PURE_STEPS * _PURE_COPIES).to(torch_dtype(env.action_space))
    for step, action in enumerate(drawn.unflatten(0, (_PURE_STEPS, 1, _PURE_COPIES))):
        world, out = worlds.advanced(env, world, action, torch.tensor([step]))
        yield action, out.next_obs, out.reward, (out.terminated, out.truncated)
