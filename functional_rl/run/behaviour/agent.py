"""Records how an agent acts and learns, with fixed weights on fixed inputs."""

import contextlib
import dataclasses
import hashlib
import math
import platform
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.version import __version__
from functional_rl.core.agent import Agent, Cycle
from functional_rl.core.settings import Setting
from functional_rl.core.state import TrainState
from functional_rl.core.tree_settings import as_text, is_tree
from functional_rl.run.behaviour import numbers
from functional_rl.run.behaviour.rankings import FixedRankings
from functional_rl.run.store.folder import Json
from functional_rl.samples import act, observed, sample_batch, sample_space
from functional_rl.spaces import MASK, Observations
from functional_rl.tree import Tree

_ROWS, _UPDATES = 64, 2
# Where schedules have moved, and where most have ended.
_STEP, _LATE_STEP = 1000, 10**6
# An optimizer that starts from zeros would turn a gradient that is only rounding into a whole step.
_FIRST_MOMENTS = 1e-8
_SMALLEST_MEASURED_LEAF = 64
# Shares of a summary's scale, on one platform and across two. Rounding can tip a ReLU, and so a gradient.
_TOLERANCES = {"acts": (1e-4, 1e-3), "explores": (1e-4, 1e-3), "metrics": (1e-4, 3e-3), "learns": (1e-3, 0.1)}
# First weights are random, so only their size is compared.
_TOLERANCE_OF_FIRST_WEIGHTS = 0.3
_VERBS = {"acts": "acts", "explores": "explores", "metrics": "learns", "learns": "learns"}


def record(agent: Agent, space: Space[object], earlier: Json, *, learning: bool) -> Json:
    """An `earlier` record lends its settings. What the agent cannot do on made-up inputs is left out."""
    values = {name: _telling_value(x) for name, x in agent.settings.items()}
    values |= {name: x for name, x in earlier.get("settings", {}).items() if name in values}
    found: Json = {"platform": _platform(), "settings": values}
    # The run itself reports a faulty agent, and better.
    with contextlib.suppress(Exception):
        space = _allowing_all(space) if agent.action_mask else space
        first = agent.init(random.key(0), **values)
        state = _with_fixed_weights(agent, first)
        obs = _observations(space)
        found["acts"] = _choosing(_acting, agent, state, obs)
        if learning:
            found["first_weights"] = _sizes(first)
            found["explores"] = _choosing(_exploring, agent, state, obs)
            found |= _learning(agent, state, space)
    return found


def difference(old: Json, new: Json, *, learning: bool) -> str | None:
    """What the agent does otherwise. Names that only one record has are passed over."""
    across = old["platform"] != new["platform"]
    for section in _TOLERANCES if learning else ["acts"]:
        if section in old and section not in new:
            return f"{_VERBS[section]} differently, or fails"
        for name in old.get(section, {}).keys() & new.get(section, {}).keys():
            was, now = (numbers.from_text(x[section][name]) for x in (old, new))
            if np.abs(was - now).max() > _TOLERANCES[section][across] * max(was[0], now[0]):
                return f"{_VERBS[section]} differently"
    if learning and "first_weights" in old and "first_weights" in new:
        was, now = (numbers.from_text(x["first_weights"]) for x in (old, new))
        if (
            len(was) == len(now)
            and (np.abs(was - now) > _TOLERANCE_OF_FIRST_WEIGHTS * np.maximum(was, now)).any()
        ):
            return "starts from other weights"
    return None


def _platform() -> str:
    """What decides how numbers are rounded."""
    software = __version__, torch.__version__, torch.get_num_threads()
    probe = torch.from_numpy(numbers.fixed(96 * 96, 0)).float().view(96, 96)
    hardware = platform.machine(), torch.backends.cpu.get_cpu_capability(), (probe @ probe).numpy().tobytes()
    return hashlib.sha256(repr((software, hardware)).encode()).hexdigest()[:8]


def _telling_value(setting: Setting) -> float | str:
    """A weight of 0 would hide the term that it weighs."""
    if is_tree(setting.default):
        return as_text(setting.default)
    return float(setting.default or min(setting.high, 0.1))


def _with_fixed_weights(agent: Agent, state: Tree) -> Tree:
    """Another release of torch may draw other first weights."""
    if not isinstance(state, TrainState):
        return state
    has_buffers = any(tree.leaves(x.buffers) for x in state.variables.values())
    other = tree.named_leaves(agent.init(random.key(1)) if has_buffers else state)
    leaves = tree.named_leaves(state)

    def fixed(name: str, leaf: Tensor) -> Tensor:
        kind = name.partition("/")[0]
        if not leaf.is_floating_point():
            return leaf
        if kind == "optimizers" and not leaf.any():
            return torch.full_like(leaf, _FIRST_MOMENTS)
        is_drawn = "/params/" in name or not torch.equal(leaf, other[name])
        if kind not in ("variables", "targets") or not is_drawn:
            return leaf
        values = numbers.fixed(leaf.numel(), zlib.crc32(name.encode()) % 2**20).reshape(leaf.shape)
        if leaf.numel() and bool((leaf == leaf.flatten()[0]).all()) and leaf.any():
            values = float(leaf.flatten()[0]) * (1 + values / 10)  # Such as a norm's gains.
        else:
            # About the inputs of one unit, without knowing the kind of layer.
            inputs = max([4, *leaf.shape[-2:], math.prod(leaf.shape[-3:]) * (leaf.ndim > 3)])
            values = values / inputs**0.5
        return torch.from_numpy(np.asarray(values)).to(leaf.dtype)

    replaced = iter([fixed(name, leaf) for name, leaf in leaves.items()])
    return tree.map(lambda _: next(replaced), state)._replace(step=torch.full_like(state.step, _STEP))


def _sizes(state: Tree) -> str:
    weights = (
        tree.leaves([x.params for x in state.variables.values()]) if isinstance(state, TrainState) else []
    )
    large = [x for x in weights if x.numel() >= _SMALLEST_MEASURED_LEAF]
    return numbers.to_text(float(x.float().square().mean().sqrt()) for x in large)


def _observations(space: Space[object]) -> Tree:
    """Small ones leave no layer saturated, and large ones reach a clip."""

    def scaled(part: Space[object], leaf: Tensor) -> Tensor:
        if not isinstance(part, Box) or not leaf.is_floating_point():
            return leaf
        factors = np.geomspace(0.01, 10, _ROWS).reshape(-1, *[1] * len(part.shape))
        return torch.from_numpy((leaf.numpy() * factors).clip(part.low, part.high)).to(leaf.dtype)

    return Observations(space).map(scaled, sample_space(space, random.key(1), (_ROWS,)))


def _allowing_all(space: Any) -> Space[object]:
    """A mask that is drawn at random might allow nothing."""
    ones = Observations(space[MASK]).map(lambda part: Box(1, 1, part.shape, np.int8))
    return Dict({**space.spaces, MASK: Tuple(ones) if isinstance(ones, tuple) else ones})


def _choosing(
    section: Callable[[Agent, Tree, Tree], dict[str, str]], agent: Agent, state: Tree, obs: Tree
) -> dict[str, str]:
    """A planner is slow, so it gets one observation. Among its many plans, some are always nearly tied."""
    if not agent.plans:
        return section(agent, state, obs)
    with FixedRankings() as rankings:
        found = section(agent, state, tree.take(obs, slice(_ROWS // 2, _ROWS // 2 + 1)))
    return found | {"scores": numbers.summary(numbers.flat(rankings.scores))}


def _acting(agent: Agent, state: Tree, obs: Tree) -> dict[str, str]:
    action = act(agent, state, obs)
    found = {"action": action}
    if agent.init_memory:
        memory = agent.act(state, obs, memory=agent.init_memory(state, obs))[1]
        found["memory"] = agent.act(state, obs, memory=memory)
    # A few choices could be the same by chance, so the numbers behind them count too.
    if not action.is_floating_point():
        key = random.key(2)
        extras = agent.explore(state, agent.init_carry(state, obs, key), obs, key)[1]
        if isinstance(extras, Mapping) and "log_prob" in extras:
            found["log_prob"] = extras["log_prob"]
        elif agent.value and not agent.init_memory:
            found["value"] = agent.value(state, obs, action)
    return {name: numbers.summary(numbers.flat(x)) for name, x in found.items()}


def _exploring(agent: Agent, state: Tree, obs: Tree) -> dict[str, str]:
    key, found = random.key(2), {}
    carry = agent.init_carry(state, obs, key)
    for step in (_STEP, _LATE_STEP):
        now = (
            state._replace(step=torch.full_like(state.step, step)) if isinstance(state, TrainState) else state
        )
        action, _, carry = agent.explore(now, carry, obs, random.fold_in(key, step))
        found[str(step)] = numbers.summary(numbers.flat(action))
    return found


def _without_search(agent: Agent) -> Agent:
    """A planner's batch gets random actions, which neither rounding tips nor a search slows."""
    if not agent.plans or (actions := agent.action_space) is None:
        return agent

    def explore(state: Tree, carry: Tree, obs: Tree, key: Tensor) -> Tree:
        return sample_space(actions, key, tree.leaves(obs)[0].shape[:1]), (), carry

    return dataclasses.replace(agent, explore=explore)


def _learning(agent: Agent, state: Tree, space: Space[object]) -> dict[str, dict[str, str]]:
    batch = sample_batch(_without_search(agent), state, space, random.key(3))
    # Some rewards lie far out, where losses and clips differ.
    batch = batch._replace(reward=batch.reward**3)
    after, count = observed(agent, state, batch), agent.updates_per_call
    if isinstance(cycle := agent.train_step, Cycle):
        after, minibatches = cycle.prepare(after, batch)
        count = tree.leaves(minibatches)[0].shape[cycle.axis]
        for index in range(min(count, _UPDATES)):
            minibatch = tree.map(lambda x, index=index: x.select(cycle.axis, index), minibatches)
            after = cycle.update(after, minibatch)
        after = cycle.finish(after, minibatch)
    else:
        after = cycle(after, batch)
    metrics = {
        name: numbers.summary(numbers.flat(x), 0.01) for name, x in getattr(after, "metrics", {}).items()
    }
    counts = numbers.summary(np.array([count, agent.updates_per_call, agent.sequence_length], float))
    changes, before = {}, _parts(state)
    for name, values in _parts(after).items():
        if len(before.get(name, ())) == len(values):
            changes[name] = numbers.summary(values - before[name], 1e-4 * numbers.length(values))
    return {"metrics": {**metrics, "/updates": counts}, "learns": changes}


def _parts(state: Tree) -> dict[str, Tree]:
    """The floats of each network, target, optimizer and extra."""
    parts = {"state": state}
    if isinstance(state, TrainState):
        kinds = ("variables", "targets", "optimizers", "extras")
        parts = {f"{kind}/{name}": x for kind in kinds for name, x in getattr(state, kind).items()}
    return {
        name: numbers.flat([x for x in tree.leaves(part) if x.is_floating_point()])
        for name, part in parts.items()
    }
