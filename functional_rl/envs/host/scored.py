"""`Scored`: makes environments to evaluate in, and measures the rewards beneath their wrappers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper

from functional_rl.envs.host import aids
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.layers import Overrides, chain_of, every_layer, has_own, inner_of, is_bypassed
from functional_rl.envs.host.sources import EnvSource, make, resolved
from functional_rl.tree import Tree

# The entry of `info` in which a member of a vector environment reports, perhaps from another process.
_ENTRY = "frl_unwrapped_reward"
_REWARD_WRAPPERS = (
    gym.RewardWrapper,
    VectorRewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.vector.NormalizeReward,
)
_ASYNC_ARGUMENTS = (
    "shared_memory",
    "copy",
    "context",
    "daemon",
    "worker",
    "observation_mode",
    "autoreset_mode",
    "max_concurrency",
)


class Scored:
    """`source` makes what the given one does, with its training aids off unless it `keeps_aids`.

    The environments must be made in this process, in the order of their slots.
    """

    def __init__(self, source: EnvSource, *, keeps_aids: bool) -> None:
        self._given, self._keeps_aids = resolved(source), keeps_aids
        self._meters: list[_Meter] = []
        self.source: EnvSource = self._made
        if isinstance(self._given, Batched):
            simulate = functools.partial(self._simulator, self._given.make)
            vars(simulate).update(getattr(self._given.make, "__dict__", {}))
            self.source = dataclasses.replace(self._given, make=simulate)

    @property
    def may_change_rewards(self) -> bool:
        return any(meter.is_on for meter in self._meters)

    def unwrapped_rewards(self) -> Array:
        """What each environment paid in the last step beneath its wrappers, or NaN if that is not known."""
        return np.hstack([meter.last for meter in self._meters])

    def _made(self) -> Any:
        return self._prepared(make(self._given))

    def _simulator(self, make_simulator: Callable[..., Any], seeds: Sequence[int]) -> object:
        simulator = make_simulator(seeds)
        return self._prepared(simulator) if isinstance(simulator, VectorEnv) else simulator

    def _prepared(self, env: Any) -> Any:
        overrides, close = Overrides(), env.close
        try:
            meter = _prepare(env, overrides, self._keeps_aids)
        except BaseException:
            close()
            raise

        def closing(**arguments: Any) -> Any:
            overrides.undo()
            self._meters.remove(meter)
            return close(**arguments)

        self._meters.append(meter)
        overrides.set(env, "close", closing)
        return env


class _Meter:
    """`last` is the sum of what the innermost environment paid during the latest step of the outermost."""

    def __init__(self, slots: int) -> None:
        self.is_on, self.last = False, np.full(slots, np.nan)
        self._sum: Array | float = 0.0
        self._has_seen_a_step = False

    def attach(self, chain: list[Any], overrides: Overrides) -> None:
        self.is_on, players = True, len(getattr(chain[-1], "possible_agents", ()))
        inner_step = getattr(chain[-1], _stepping(chain[-1]))

        def inner(*args: object, **kwargs: object) -> object:
            result = inner_step(*args, **kwargs)
            self._sum, self._has_seen_a_step = self._sum + self._paid(result, players), True
            return result

        overrides.set(chain[-1], _stepping(chain[-1]), inner)
        outer_step = getattr(chain[0], _stepping(chain[0]))

        def outer(*args: object, **kwargs: object) -> object:
            # Steps that a wrapper takes in a reset belong to no episode.
            self._sum = 0.0
            result = outer_step(*args, **kwargs)
            # A wrapper may reach the simulator in some other way than by its step.
            self.last[:] = self._sum if self._has_seen_a_step else np.nan
            return result

        overrides.set(chain[0], _stepping(chain[0]), outer)

    def _paid(self, result: tuple[Tree, ...], players: int) -> Array | float:
        reward, info = result[1], result[-1]
        try:
            if players:
                return sum(np.asarray(x, float).item() for x in reward.values()) / players
            paid = np.array(reward.cpu() if hasattr(reward, "cpu") else reward, float).reshape(len(self.last))
        except (TypeError, ValueError):  # As when a wrapper weighs several objectives into one number.
            return np.nan
        for entries in (info, info.get("final_info")) if isinstance(info, Mapping) else ():
            if isinstance(entries, Mapping) and _ENTRY in entries:
                paid = np.where(entries[f"_{_ENTRY}"], entries[_ENTRY], paid)
        return paid


def _stepping(layer: object) -> str:
    """The method that gives a step's result."""
    return "step_wait" if isinstance(layer, AsyncVectorEnv) else "step"


def _may_change_rewards(layers: list[object]) -> bool:
    wrappers = [x for x in layers if inner_of(x) is not None and not is_bypassed(x)]
    return any(isinstance(x, _REWARD_WRAPPERS) or has_own(x, "step") for x in wrappers)


def _prepare(env: object, overrides: Overrides, keeps_aids: bool) -> _Meter:
    chain = chain_of(env)
    if not keeps_aids:
        aids.turn_off(chain, overrides)
    members_report = False
    if isinstance(chain[-1], SyncVectorEnv):
        members_report = sum(_prepare_member(x, overrides, keeps_aids) for x in chain[-1].envs) > 0
    elif isinstance(chain[-1], AsyncVectorEnv):
        members_report = _restart_if_needed(chain[-1], keeps_aids)
    meter = _Meter(env.num_envs if isinstance(env, VectorEnv) else 1)
    if members_report or _may_change_rewards(chain):
        meter.attach(chain, overrides)
    return meter


def _prepare_member(env: Any, overrides: Overrides, keeps_aids: bool) -> bool:
    """Return whether it reports its unwrapped rewards in `info`."""
    meter = _prepare(env, overrides, keeps_aids)
    step = env.step

    def reporting(action: Tree) -> tuple[Tree, ...]:
        *result, info = step(action)
        return (*result, {**info, _ENTRY: float(meter.last[0])})

    if meter.is_on:
        overrides.set(env, "step", reporting)
    return meter.is_on


def _member(make_member: Callable[[], Any], keeps_aids: bool) -> Any:
    env = make_member()
    _prepare_member(env, Overrides(), keeps_aids)
    return env


def _restart_if_needed(vector: Any, keeps_aids: bool) -> bool:
    """Its members are out of reach in their processes, so it starts again with prepared ones."""
    with every_layer(vector) as layers:
        if not _may_change_rewards(layers) and not any(map(aids.is_aid, layers)):
            return False
    arguments = {name: getattr(vector, name) for name in _ASYNC_ARGUMENTS if hasattr(vector, name)}
    vector.close()
    vector.closed = False
    AsyncVectorEnv.__init__(
        vector, [functools.partial(_member, x, keeps_aids) for x in vector.env_fns], **arguments
    )
    return True
