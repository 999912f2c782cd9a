"""Walks through an environment's wrappers, and changes them in ways that can be undone."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from functional_rl.envs.host.protocols import Steppable, Wrapping
from functional_rl.envs.host.teams import Team, has_players
from functional_rl.tree import Tree

_ABSENT = object()


def inner_of(layer: object) -> Any:
    """What a wrapper wraps, or None for anything else."""
    if isinstance(layer, gym.Wrapper | VectorWrapper):
        return layer.env
    inner = vars(layer).get("env") if has_players(layer) else None
    return inner if has_players(inner) and not hasattr(inner, "agent_iter") else None


def chain_of(env: object) -> list[Any]:
    """The wrappers from the outermost in, and last what they wrap. Those of a team are its game's."""
    chain = [env.game if isinstance(env, Team) else env]
    while inner_of(chain[-1]) is not None:
        chain.append(inner_of(chain[-1]))
    return chain


@contextlib.contextmanager
def every_layer(env: object) -> Iterator[list[Any]]:
    """The chain, and then that of a vector environment's first member: a spare one, if it runs elsewhere."""
    chain = chain_of(env)
    if isinstance(chain[-1], AsyncVectorEnv):
        with contextlib.closing(chain[-1].env_fns[0]()) as spare:
            yield chain + chain_of(spare)
    else:
        yield chain + (chain_of(chain[-1].envs[0]) if isinstance(chain[-1], SyncVectorEnv) else [])


def spaces_in(env: Any) -> tuple[gym.Space[object], gym.Space[object]]:
    """The observation and action space of one environment, or of one player."""
    if has_players(env):
        return env.observation_space(env.possible_agents[0]), env.action_space(env.possible_agents[0])
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def has_own(layer: object, method: str) -> bool:
    """Whether the method is code from outside Gymnasium and this library."""
    module = getattr(getattr(type(layer), method, None), "__module__", None)
    return module is not None and not module.startswith(("gymnasium.", "functional_rl."))


class Overrides:
    """Attributes that are set on objects until `undo`. A factory's objects may outlive a run."""

    def __init__(self) -> None:
        self._before: list[tuple[object, str, object]] = []

    def set(self, target: object, name: str, value: object) -> None:
        self._before.append((target, name, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value

    def bypass(self, layer: Wrapping, *methods: str) -> None:
        """Hand these calls straight to what the layer wraps."""
        for method in methods:
            self.set(layer, method, _Forward(layer.env, method))

    def pay_from(self, layer: Steppable, beneath: Steppable) -> None:
        """Make the layer pay what the one `beneath` it does, whatever else it changes."""
        paid: list[Tree] = []
        inner_step, outer_step = beneath.step, layer.step

        def noting(action: Tree) -> Any:
            result = inner_step(action)
            paid.append(dict(result[1]) if isinstance(result[1], Mapping) else np.array(result[1]))
            return result

        def paying(action: Tree) -> tuple[Tree, ...]:
            paid.clear()
            obs, reward, *rest = outer_step(action)
            if isinstance(reward, Mapping):
                return (obs, {name: sum(x.get(name, 0) for x in paid) for name in reward}, *rest)
            # Several objectives are no score until a wrapper has weighed them.
            is_known = paid and all(x.size == np.size(reward) for x in paid)
            return (obs, sum(paid) if is_known else reward, *rest)

        self.set(beneath, "step", noting)
        self.set(layer, "step", paying)

    def undo(self) -> None:
        while self._before:
            target, name, value = self._before.pop()
            if value is _ABSENT:
                del vars(target)[name]
            else:
                vars(target)[name] = value


class _Forward:
    """It looks the method up at each call, since that may be overridden later."""

    def __init__(self, target: object, method: str) -> None:
        self._target, self._method = target, method

    def __call__(self, *args: object, **kwargs: object) -> object:
        return getattr(self._target, self._method)(*args, **kwargs)


def is_bypassed(layer: object) -> bool:
    return isinstance(vars(layer).get("step"), _Forward)
