"""`Stream`: the global random generators as one environment sees them.

While an environment is called, the generators hold its own state. That is so from its first call, because a
draw can be noticed only when it is too late to undo it.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from functional_rl.envs.host import global_generators as generators
from functional_rl.envs.host.global_generators import GENERATORS, State
from functional_rl.envs.host.protocols import Steppable
from functional_rl.tree import Tree

_SEEDING = "functional_rl_seed_global_generators"
_USUAL = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


class Stream:
    """Inside `with stream:`, draws come from it. It has no state until `seed` is called."""

    def __init__(self) -> None:
        self._state: State = None
        self._has_drawn = False
        self._found: Any = None

    def seed(self, seed: int) -> None:
        self._state, self._has_drawn = _seeded(seed), False

    def __enter__(self) -> None:
        self._found = generators.set_aside()
        generators.write(self._state)

    def __exit__(self, *error: object) -> None:
        if not generators.are_at(self._state):
            self._state, self._has_drawn = generators.read(), True
        generators.put_back(self._found)
        self._found = None

    def step(self, env: Steppable, action: Tree) -> tuple[Tree, ...]:
        """At half the cost of `with`, for a caller who has set the user's state aside for many steps."""
        generators.write(self._state)
        result = env.step(action)
        if not generators.are_at(self._state):
            self._state, self._has_drawn = generators.read(), True
        return result

    def position(self) -> State:
        """Its state, or None if that follows from its seed."""
        return self._state if self._has_drawn else None

    def move_to(self, position: State) -> None:
        if position is not None:
            self._state, self._has_drawn = position, True


class NoStream(Stream):
    """For an environment that is known to draw nothing."""

    def seed(self, seed: int) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def step(self, env: Steppable, action: Tree) -> tuple[Tree, ...]:
        return env.step(action)


def stream_for(env: object) -> Stream:
    return NoStream() if is_all_gymnasiums(env) else Stream()


def is_all_gymnasiums(env: object) -> bool:
    """Whether no other code runs in its steps. Gymnasium's own draws from `np_random` only."""
    methods = (getattr(env, name, None) for name in ("step", "reset"))
    modules = (getattr(x, "__module__", None) or "" for x in (type(env), *methods))
    if not all(name.startswith("gymnasium.") for name in modules):
        return False
    if isinstance(env, SyncVectorEnv):
        return all(map(is_all_gymnasiums, env.envs))
    if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return True
    # A wrapper such as TransformObservation holds a function of the user's. The usual ones hold none, and
    # asking for an object's dict would slow every later access to its attributes.
    held = () if isinstance(env, _USUAL) else vars(env).items()
    return not any(callable(x) for name, x in held if name != "close") and is_all_gymnasiums(env.env)


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    found = generators.set_aside()
    try:
        yield
    finally:
        generators.put_back(found)


@contextlib.contextmanager
def constructing(seed: int) -> Iterator[None]:
    """Draws inside follow from the seed, and are not those that `Stream.seed` gives for it."""
    with left_as_found():
        generators.seed_all(2 * seed + 1)
        yield


def _seeded(seed: int) -> State:
    with left_as_found():
        generators.seed_all(2 * seed)
        return generators.read()


def as_json(position: State, seed: int) -> dict[str, object]:
    """The state of each generator that has moved since `Stream.seed(seed)`."""
    if position is None:
        return {}
    with left_as_found():
        generators.write(_seeded(seed))
        first = {x.name: x.get() for x in GENERATORS}
        generators.write(position)
        now = {x.name: x.get() for x in GENERATORS}
    return {name: state for name, state in now.items() if state != first[name]}


def from_json(states: Mapping[str, object], seed: int) -> State:
    if not states:
        return None
    with left_as_found():
        generators.write(_seeded(seed))
        for generator in GENERATORS:
            if generator.name in states:
                generator.set(states[generator.name])
        return generators.read()


class DeviceStream(Stream):
    """For a simulator on a GPU, which also draws from the generator of its device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._generator = torch.cuda.default_generators[device.index]
        self._other = self._generator.get_state()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._other = torch.Generator(self._generator.device).manual_seed(seed).get_state()

    def _swap(self) -> None:
        state, self._other = self._other, self._generator.get_state()
        self._generator.set_state(state)

    def __enter__(self) -> None:
        super().__enter__()
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()
        super().__exit__()


class _WithStream(gym.Wrapper[Tree, Tree, Tree, Tree]):
    def __init__(self, env: gym.Env[Tree, Tree]) -> None:
        super().__init__(env)
        self.stream = Stream()

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Tree, dict[str, object]]:
        with self.stream:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Tree) -> tuple[Tree, SupportsFloat, bool, bool, dict[str, object]]:
        with self.stream:
            return self.env.step(action)


def seed_each(vector: object, seeds: Sequence[int]) -> None:
    """Give each environment inside one of Gymnasium's vector environments a stream, and seed it."""
    if isinstance(vector, AsyncVectorEnv):
        # Each has a process, and so the generators, to itself.
        vector.set_attr(_SEEDING, [functools.partial(generators.seed_all, 2 * seed) for seed in seeds])
        vector.call(_SEEDING)
    elif isinstance(vector, SyncVectorEnv) and not is_all_gymnasiums(vector):
        wrapped = [env if isinstance(env, _WithStream) else _WithStream(env) for env in vector.envs]
        for env, seed in zip(wrapped, seeds, strict=True):
            env.stream.seed(seed)
        vector.envs[:] = wrapped
