"""Plays a few steps of a spare environment, outside any run."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl.envs.host.groups import as_reward
from functional_rl.envs.host.masks import allowed_action
from functional_rl.envs.host.protocols import Steppable
from functional_rl.spaces import MASK
from functional_rl.tree import Tree


def episode(env: Steppable, steps: int, **seed: int) -> list[tuple[Tree, ...]]:
    """The observation, reward and flags of each of the first steps, under the same actions every time."""
    generator, obs = np.random.default_rng(0), called(env, "reset", 2, **seed)[0]
    seen = [(copy.deepcopy(obs),)]
    for _ in range(steps):
        try:
            obs, reward, *ended, _ = called(env, "step", 5, allowed_action(env, obs, generator))
        except FailedError:
            # It may refuse an action that the agent would never take, so the run must find that out.
            break
        seen.append((copy.deepcopy(obs), as_reward(reward), *map(bool, ended)))  # type: ignore[arg-type]
        if any(ended):
            break
    return seen


def offers_mask(env: Any) -> bool:
    """Whether it says which actions it allows, in any of the places where a run would look."""
    space = getattr(env, "single_observation_space", env.observation_space)
    if MASK in getattr(space, "spaces", ()):
        return True
    with contextlib.suppress(Exception):  # It may be batched, or forbid a reset in mid-episode.
        return bool(env.has_wrapper_attr("action_masks") or MASK in env.reset(seed=0)[1])
    return False


class FailedError(InputError):
    """An environment's own error, which says nothing of its interface."""


def called(env: object, method: str, parts: int, *args: object, **kwargs: object) -> Any:
    wanted = {"reset": "(observation, info)", "step": "(observation, reward, terminated, truncated, info)"}[
        method
    ]
    advice = "For an environment of the old Gym, see Gymnasium's migration guide"
    try:
        result = getattr(env, method)(*args, **kwargs)
    except Exception as error:
        # A wrapper takes the result apart before we see it.
        is_old = "values to unpack" in str(error) or "keyword argument 'seed'" in str(error)
        hint = f". It must return {wanted}, and reset must take a seed. {advice}" * is_old
        raise (InputError if is_old else FailedError)(
            f"the environment's {method} raised {type(error).__name__}: {error}{hint}"
        ) from error
    is_right = isinstance(result, tuple | list) and len(result) == parts
    if not is_right or (method == "reset" and not isinstance(result[1], Mapping | None)):
        raise InputError(f"the environment's {method} must return {wanted}, got {result!r:.80}. {advice}")
    return result
