"""Which environment a run trains in, and which one scores it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from functional_rl._base.errors import InputError
from functional_rl.envs import pure
from functional_rl.envs.checks.interface import AS_IS, check_same_interface, with_inherited
from functional_rl.envs.checks.wrapper_trials import keeps_statistics
from functional_rl.envs.host import aids
from functional_rl.envs.host.adapter import PureAsGymnasium
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.layers import every_layer
from functional_rl.envs.host.sources import EnvSource, calls_in, configured, make
from functional_rl.run.fields import as_json
from functional_rl.run.options import OPTIONS, check_size


def sources_of(
    env: EnvSource | None, given: Mapping[str, object], joint_state: bool, *, is_new: bool = False
) -> tuple[EnvSource | None, EnvSource | None]:
    """What makes the environments to train in, and those to evaluate in.

    Wrappers that are training aids are still in the second. A player turns them off.
    """
    kwargs, wrappers, other, other_kwargs, other_wrappers, frames, keeps_aids, as_is = (
        _checked(given, name)
        for name in (
            "env_kwargs",
            "wrappers",
            "eval_env",
            "eval_env_kwargs",
            "eval_wrappers",
            "frame_stack",
            "score_wrapped",
            "eval_as_is",
        )
    )
    check_size("frame_stack", frames)
    if env is None and (kwargs or wrappers):
        raise InputError("env_kwargs and wrappers need an environment")
    kwargs, other_kwargs, calls = as_json(kwargs), as_json(other_kwargs), calls_in(wrappers)
    added = frames, bool(given.get("action_masks")), joint_state
    trained = None if env is None else configured(env, kwargs, calls, *added)
    if is_new and not as_is and isinstance(trained, Batched):
        trained = _refusing_statistics(trained)
    if not other:
        off = {} if keeps_aids else _pool_aids_off(trained)
        return trained, configured(env, kwargs | off, calls, *added) if env and off else trained
    own = [dataclasses.replace(x, finish=lambda outer, _: aids.keep(outer)) for x in calls_in(other_wrappers)]
    scored = configured(other, other_kwargs, own, *added)
    off = {} if keeps_aids else _pool_aids_off(scored)
    if off:
        scored = configured(other, off | other_kwargs, own, *added)
    # What can take no wrappers is compared with the training environment later, and may then be refused.
    if env is not None and calls and not as_is and not isinstance(scored, Batched):
        plain = configured(other, other_kwargs, [])
        plain = functools.partial(PureAsGymnasium, plain) if isinstance(plain, pure.Env) else plain
        merged = with_inherited(configured(env, kwargs, []), calls, plain, own)
        if len(merged) > len(own):
            scored = configured(plain, {}, merged, *added)
    if is_new and not as_is and isinstance(scored, Batched):
        scored = _refusing_statistics(scored)
    # A run tells by identity whether each member is scored under its own constants.
    return trained, dataclasses.replace(scored) if isinstance(scored, pure.Env) else scored


def _checked(given: Mapping[str, object], name: str) -> Any:
    value = OPTIONS[name].default if given.get(name) is None else given[name]
    OPTIONS[name].check(name, value)
    return value


def _pool_aids_off(source: EnvSource | None) -> dict[str, bool]:
    config = getattr(source.make, "pool_config", {}) if isinstance(source, Batched) else {}
    return aids.pool_options_off(config)


def _refusing_statistics(source: Batched) -> Batched:
    """A simulator is too dear for a spare copy, so it is checked when the run makes it."""
    if hasattr(source.make, "pool_config"):
        return source
    checked = functools.partial(_checked_simulator, source.make)
    vars(checked).update(getattr(source.make, "__dict__", {}))
    return dataclasses.replace(source, make=checked)


def _checked_simulator(make_simulator: Callable[..., Any], *args: object, **kwargs: object) -> object:
    simulator = make_simulator(*args, **kwargs)
    try:
        check_statistics(simulator)
    except InputError:
        simulator.close()
        raise
    return simulator


def _keeper_of_statistics(env: object) -> str | None:
    with every_layer(env) as layers:
        return next((type(x).__name__ for x in layers if keeps_statistics(x)), None)


def check_statistics(env: object) -> None:
    """Refuse a spare copy whose wrappers keep running statistics of observations."""
    name = _keeper_of_statistics(env)
    if name:
        raise InputError(
            f"the wrapper {name} keeps running statistics of observations, which evaluations, checkpoints "
            "and an exported policy would not have. Use normalize_observations (--normalize-observations) in "
            f"its place, or freeze its statistics. {AS_IS}"
        )


def check_stored(env: EnvSource | None, eval_env: EnvSource) -> None:
    """Before a stored run is evaluated, perhaps in another environment than it has known."""
    if env is None or isinstance(env, Batched | pure.Env):
        return
    with contextlib.ExitStack() as stack:
        trained = stack.enter_context(contextlib.closing(make(env)))
        if eval_env is not env:
            is_made = not isinstance(eval_env, Batched)
            other = stack.enter_context(contextlib.closing(make(eval_env))) if is_made else eval_env
            check_same_interface(trained, other)
        name = _keeper_of_statistics(trained)
    if name:
        raise InputError(
            f"this run trained behind the wrapper {name}, whose running statistics no folder holds, so no "
            f"score would be the trained policy's; train again with normalize_observations. {AS_IS}"
        )
