"""Which environment a run trains in, and which one scores it."""

import warnings
from collections.abc import Mapping
from typing import Any

from functional_rl.envs import checking
from functional_rl.envs.sources import EnvSource, configured, keeps_observation_statistics, reward_changer
from functional_rl.errors import InputError
from functional_rl.run.fields import as_json
from functional_rl.run.options import OPTIONS, check_size


def sources_of(
    env: EnvSource | None, given: Mapping[str, Any], joint_state: bool
) -> tuple[EnvSource | None, EnvSource | None]:
    """What makes the environments to train in, and those to evaluate in."""
    names = ("env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "eval_wrappers", "frame_stack")
    values = [OPTIONS[name].default if given.get(name) is None else given[name] for name in names]
    for name, value in zip(names, values, strict=True):
        OPTIONS[name].check(name, value)
    kwargs, wrappers, other, other_kwargs, other_wrappers, frames = values
    check_size("frame_stack", frames)
    if env is None and (kwargs or wrappers):
        raise InputError("env_kwargs and wrappers need an environment")
    added = frames, bool(given.get("action_masks")), joint_state
    env = None if env is None else configured(env, as_json(kwargs), wrappers, *added)
    return env, configured(other, as_json(other_kwargs), other_wrappers, *added) if other else env


def check_wrappers(env: Any, *, is_scored: bool) -> None:
    if keeps_observation_statistics(env):
        warnings.warn(
            "NormalizeObservation keeps statistics that neither evaluation nor an exported policy has; "
            "use normalize_observations (--normalize-observations)",
            stacklevel=2,
        )
    with checking.watching_global_generators():
        name = is_scored and reward_changer(env)
    if name:
        warnings.warn(
            f"the wrapper {name} changes rewards, so eval.csv will hold its returns and not the task's own; "
            "name the plain task in eval_env (--eval-env)",
            stacklevel=2,
        )
