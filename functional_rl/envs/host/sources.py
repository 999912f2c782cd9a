"""Makes an environment from its id or function, its keyword arguments and its wrappers."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from functional_rl._base import naming
from functional_rl._base.errors import InputError, check_count
from functional_rl.core.settings import check_names
from functional_rl.envs import pure
from functional_rl.envs.host import batched
from functional_rl.envs.host.adapter import PureAsGymnasium
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.layers import every_layer
from functional_rl.envs.host.masks import WithMasks
from functional_rl.envs.host.protocols import Steppable
from functional_rl.envs.host.teams import Team, has_players
from functional_rl.envs.pure.environment import with_constants, with_frames

EnvSource = str | Callable[..., Any] | pure.Env | Batched

_NO_LIMIT_IN_ENVPOOL = 2**31 - 1
SAME_OBJECT = "the factory returned the same environment twice; it must make a new one at each call"


@dataclasses.dataclass(frozen=True)
class Call:
    """A wrapper to apply. `finish` is then given the wrapped environment, and the one before."""

    name: str
    arguments: dict[str, object]
    finish: Callable[[Steppable, Steppable], None] = lambda outer, inner: None


def resolved(source: EnvSource, kwargs: Mapping[str, object] = {}) -> EnvSource:
    """The pure environment, batched simulator or function that the source names, or else the source."""
    if isinstance(source, str) and source.startswith(batched.ENVPOOL):
        return batched.envpool(source.removeprefix(batched.ENVPOOL), **kwargs)
    if isinstance(source, str) and source.startswith("frl/"):
        return _built_in(source, kwargs)
    if isinstance(source, str) and naming.FUNCTION.fullmatch(source):
        module, _, name = source.partition(":")
        with contextlib.suppress(ImportError):  # Gymnasium will say so.
            found = getattr(importlib.import_module(module), name, None)
            is_factory = callable(found) and not any(name in (x.id, x.name) for x in gym.registry.values())
            source = found if is_factory or isinstance(found, pure.Env | Batched) else source  # type: ignore[assignment]
    if isinstance(source, Batched) and kwargs:
        return dataclasses.replace(source, make=functools.partial(source.make, **kwargs))
    return with_constants(source, kwargs) if isinstance(source, pure.Env) and kwargs else source


def _built_in(name: str, kwargs: Mapping[str, object]) -> pure.Env:
    """Arguments of its function, such as a board's size, build it. The others are its constants."""
    check_names("pure environment", [name], pure.ENVS)
    build = pure.ENVS[name]
    static = inspect.signature(build).parameters
    env = build(**{n: x for n, x in kwargs.items() if n in static})
    check_names("argument of the environment", kwargs, [*static, *env.settings, "max_episode_steps"])
    return with_constants(env, {n: x for n, x in kwargs.items() if n not in static})


def make(source: EnvSource, /, **kwargs: object) -> Any:
    """Make one environment or vector environment from an id or a factory."""
    env = bare(source, kwargs)
    return Team(env, masks=False, joint_state=False) if has_players(env) else env


def bare(source: EnvSource, kwargs: Mapping[str, Any] = {}) -> Any:
    """As `make`, but a game of several players stays what it is."""
    if isinstance(source := resolved(source, kwargs), pure.Env):
        return PureAsGymnasium(source)
    refused: tuple[type[Exception], ...] = (gym.error.Error, ImportError, ValueError) * isinstance(
        source, str
    )
    refused += (TypeError,) * bool(kwargs)
    try:
        env = gym.make(source, **kwargs) if isinstance(source, str) else callable(source) and source(**kwargs)
    except refused as error:
        raise InputError(f"cannot make the environment {source!r}: {error}") from error
    if not isinstance(env, gym.Env | VectorEnv) and not has_players(env):
        raise InputError(
            f"env must be a Gymnasium id, or a function that makes a new environment; got {source!r}"
        )
    return env


def calls_in(wrappers: Sequence[str]) -> list[Call]:
    """In `wrappers`, each name is followed by its `NAME=VALUE` words."""
    calls: list[Call] = []
    for word in " ".join(wrappers).split():
        if "=" not in word:
            calls.append(Call(word, {}))
        elif calls:
            calls[-1].arguments.update([naming.keyword(word)])
        else:
            raise InputError(f"wrappers must start with a wrapper's name, got {word!r}")
    return calls


def configured(
    source: EnvSource,
    kwargs: Mapping[str, object],
    calls: Sequence[Call],
    frames: int = 1,
    masks: bool = False,
    joint_state: bool = False,
) -> EnvSource:
    """The source with all that a run adds."""
    check_count("frame_stack", frames)
    if isinstance(known := resolved(source, kwargs), pure.Env | Batched):
        if calls or (frames > 1 and isinstance(known, Batched)):
            kind = "a batched simulator" if isinstance(known, Batched) else "a pure environment"
            raise InputError(
                f"{'wrappers are' if calls else 'frame_stack is'} not for {kind}; change it itself"
            )
        return with_frames(known, frames) if frames > 1 and isinstance(known, pure.Env) else known
    return (
        functools.partial(_wrapped, source, kwargs, calls, frames, masks, joint_state)
        if kwargs or calls or frames > 1 or masks or joint_state
        else source
    )


def _wrapped(
    source: EnvSource,
    kwargs: Mapping[str, object],
    calls: Sequence[Call],
    frames: int,
    masks: bool,
    joint_state: bool,
    /,
    **more: object,
) -> Steppable:
    env = bare(source, {**kwargs, **more})
    try:
        for call in calls:
            env = wrap(env, call)
        if frames > 1 and not isinstance(env, gym.Env):
            raise InputError("frame_stack needs ordinary environments; stack frames inside any other kind")
        if has_players(env):
            return Team(env, masks=masks, joint_state=joint_state)
        env = gym.wrappers.FrameStackObservation(env, frames) if frames > 1 else env
        return WithMasks(env) if masks and isinstance(env, gym.Env) else env
    except InputError:
        env.close()
        raise


def wrap(env: Steppable, call: Call) -> Any:
    name, arguments = call.name, call.arguments
    if ":" not in name:
        check_names("wrapper", [name], [x for x in gym.wrappers.__all__ if x[0].isupper()])
    try:
        wrapped = (naming.function(name) if ":" in name else getattr(gym.wrappers, name))(env, **arguments)
    except (TypeError, AssertionError, ValueError, gym.error.Error) as error:
        raise InputError(f"cannot apply the wrapper {name}: {error}") from error
    if not isinstance(wrapped, gym.Env | VectorEnv) and not has_players(wrapped):
        raise InputError(f"the wrapper {name} must return an environment, got a {type(wrapped).__name__}")
    call.finish(wrapped, env)
    return wrapped


def layers_of(env: object) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers_of(env.env)
    elif isinstance(env, gym.vector.SyncVectorEnv):
        yield from layers_of(env.envs[0])
    elif isinstance(env, Team):
        yield getattr(env.game, "unwrapped", env.game)


def time_limit(env: object) -> int:
    """The most steps that an episode is declared to take, or 0. Nothing says that the limit is kept."""
    if isinstance(env, Batched):
        limit = getattr(env.make, "pool_config", {}).get("max_episode_steps", 0)
        return 0 if limit == _NO_LIMIT_IN_ENVPOOL else int(limit)
    with every_layer(env) as layers:
        limits = [getattr(getattr(x, "spec", None), "max_episode_steps", None) for x in layers]
        limits += [x._max_episode_steps for x in layers if isinstance(x, gym.wrappers.TimeLimit)]
        limits += [x.pure.max_steps for x in layers if isinstance(x, PureAsGymnasium)]
        # PettingZoo's games declare theirs so.
        limits += [getattr(x, "max_cycles", None) for x in layers_of(env) if isinstance(env, Team)]
    return max((int(x) for x in limits if isinstance(x, int | float | np.number) and x < np.inf), default=0)


def stack_of(env: object) -> int:
    """How many frames an observation is known to stack along its first axis."""
    if isinstance(env, Batched):
        return int(getattr(env.make, "stack", 1))
    return next(
        (x.stack_size for x in layers_of(env) if isinstance(x, gym.wrappers.FrameStackObservation)), 1
    )
