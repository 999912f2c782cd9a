"""Gives an evaluation the observation and action wrappers that the policy was trained behind."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from functional_rl._base.errors import InputError
from functional_rl.envs.checks.wrapper_trials import stands_between
from functional_rl.envs.host.layers import Overrides, chain_of, every_layer, inner_of, spaces_in
from functional_rl.envs.host.sources import Call, EnvSource, bare, wrap

AS_IS = "If you mean that, pass eval_as_is (--eval-as-is)"
_RESCALING = (gym.wrappers.RescaleObservation, gym.wrappers.RescaleAction)


def with_inherited(
    env: EnvSource, calls: Sequence[Call], eval_env: EnvSource, eval_calls: Sequence[Call]
) -> list[Call]:
    """`eval_calls`, among those of `calls` that stand between policy and task and that `eval_env` lacks."""
    present, final_form, is_vector = _contents(eval_env, eval_calls)
    merged, waiting, found = [], list(eval_calls), []
    with contextlib.ExitStack() as stack:
        layer = bare(env)
        stack.callback(lambda: layer.close())
        if isinstance(layer, VectorEnv) != is_vector:
            return list(eval_calls)  # No wrapper fits both.
        with every_layer(layer) as layers:
            present -= collections.Counter(map(_kind, layers))
        for call in calls:
            inner, layer = layer, wrap(layer, call)
            added = _added(layer, inner)
            kept = [stands_between(x) for x in added]
            kinds = collections.Counter(_kind(x) for x, is_kept in zip(added, kept, strict=True) if is_kept)
            found.append((call, kept, kinds, _form(layer) != _form(inner)))
        is_in_form = _form(layer) == final_form
    for call, kept, kinds, changes_form in found:
        names = [x.name for x in waiting]
        if call.name in names:
            merged += waiting[: names.index(call.name) + 1]
            del waiting[: names.index(call.name) + 1]
        elif not kinds <= present and not (changes_form and is_in_form):
            merged.append(dataclasses.replace(call, finish=functools.partial(_interface_only, kept)))
        present -= kinds
    # Wrappers that only the evaluation has belong to its task, and so go beneath the policy's.
    return merged + waiting if len(waiting) < len(eval_calls) else waiting + merged


def check_same_interface(env: object, eval_env: object) -> None:
    """Refuse an `eval_env` that lacks a wrapper through which the policy saw or acted in `env`."""
    with every_layer(eval_env) as layers:
        present = collections.Counter(map(_kind, layers))
    with every_layer(env) as layers:
        for layer in (x for x in layers if inner_of(x) is not None):
            present[_kind(layer)] -= 1
            # The spaces are compared elsewhere, so an eval_env that fits has done such a wrapper's work.
            if present[_kind(layer)] < 0 and not _only_changes_form(layer) and stands_between(layer):
                raise InputError(
                    f"the policy is trained behind the wrapper {type(layer).__name__}, which changes "
                    "observations or actions, but eval_env lacks it. Make eval_env with the same wrapper. "
                    f"{AS_IS}"
                )


def _only_changes_form(layer: Any) -> bool:
    reshaping = (gym.wrappers.FlattenObservation, gym.wrappers.ReshapeObservation)
    return isinstance(layer, reshaping) or _form(layer) != _form(layer.env)


def _contents(source: EnvSource, calls: Sequence[Call]) -> tuple[collections.Counter[Hashable], object, bool]:
    """The kinds of its layers, the form of its spaces, and whether it is a vector environment."""
    env = bare(source)
    try:
        # One that needs an inherited wrapper beneath it is tried again with that.
        with contextlib.suppress(InputError):
            for call in calls:
                env = wrap(env, call)
        with every_layer(env) as layers:
            return collections.Counter(map(_kind, layers)), _form(env), isinstance(env, VectorEnv)
    finally:
        env.close()


def _kind(layer: object) -> Hashable:
    """It is equal for two wrappers that do the same, also if one of them is for vector environments."""
    layer = vars(layer).get("wrapper", layer) if isinstance(layer, gym.vector.VectorWrapper) else layer
    if isinstance(layer, _RESCALING):
        return type(layer).__name__, str(
            layer.action_space if isinstance(layer, gym.ActionWrapper) else layer.observation_space
        )
    code = getattr(getattr(layer, "__dict__", {}).get("func"), "__code__", None)
    return type(layer).__name__, code and (code.co_code, code.co_consts, code.co_names)


def _form(env: object) -> object:
    """The spaces without their bounds."""

    def form(space: Any) -> object:
        parts = getattr(space, "spaces", None)
        if parts is None:
            return type(space), space.shape
        return {name: form(x) for name, x in (parts.items() if hasattr(parts, "items") else enumerate(parts))}

    return [form(space) for space in spaces_in(env)]


def _added(outer: object, inner: object) -> list[Any]:
    """The layers that one call put around `inner`."""
    beneath = {id(x) for x in chain_of(inner)}
    return [x for x in chain_of(outer) if id(x) not in beneath]


def _interface_only(kept: Sequence[bool], outer: object, inner: object) -> None:
    """Leave of these wrappers only what they do to observations and actions."""
    for layer, is_kept in zip(_added(outer, inner), kept, strict=False):
        if is_kept:
            Overrides().pay_from(layer, layer.env)
        elif inner_of(layer) is not None:
            Overrides().bypass(layer, "step", "reset")
