"""`SharedValues`: the Python values that both an agent's functions and its environment's code can reach."""

from collections.abc import Iterator

import gymnasium as gym

from functional_rl._compiler import guards
from functional_rl.envs.host.environments import Environments
from functional_rl.envs.host.teams import Team


class SharedValues:
    """Only these can change in the environment's step, and they are far quicker to watch than all values."""

    def __init__(self, agent: object, envs: Environments) -> None:
        reached, own = guards.snapshot(*_code_of(envs._first)), guards.snapshot(agent)
        self._guards = [guard for place, guard in own.items() if place in reached]
        self._has_changed = False

    def may_have_changed(self) -> bool:
        """It stays true after the first change, which may have brought other values within reach."""
        self._has_changed = self._has_changed or not guards.hold(self._guards)
        return self._has_changed


def _code_of(env: object) -> Iterator[object]:
    """The search does not go through Gymnasium's own layers, so each is a root."""
    yield from (getattr(env, name, None) for name in ("step", "reset"))
    yield from filter(callable, getattr(env, "__dict__", {}).values())
    if isinstance(env, gym.vector.SyncVectorEnv):
        yield from _code_of(env.envs[0])
    elif isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from _code_of(env.env)
    elif isinstance(env, Team):
        yield from _code_of(env.game)
