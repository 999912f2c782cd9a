"""Probes a run's environments in spare copies, and checks that its data and its agent fit them."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.data import Dataset
from functional_rl.data.datasets.columns import fitted, fitted_actions
from functional_rl.data.replay.hindsight import check_goal_rewards
from functional_rl.envs import pure
from functional_rl.envs.checks import checking, trials
from functional_rl.envs.checks.interface import check_same_interface
from functional_rl.envs.host import aids
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.environments import spaces_of
from functional_rl.envs.host.sources import EnvSource, make, stack_of
from functional_rl.run.env_sources import check_statistics
from functional_rl.run.outline import Outline, outline
from functional_rl.spaces import Observations
from functional_rl.tree import Tree

_CHOICES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


class Probed(NamedTuple):
    """What a copy of the training environment showed. The defaults stand for a run without one."""

    closed_env: Any = None
    spaces: Any = (None, None)
    num_envs: int = 0
    stack: int = 1
    outlines: Mapping[str, Outline] = {}
    offers_mask: bool = False


def probe(
    env: EnvSource | None,
    eval_env: EnvSource | None,
    options: Mapping[str, object],
    *,
    is_new: bool,
    has_data: bool,
) -> Probed:
    """Make each environment once. Those of a new run also play a few steps, which finds their faults."""
    found = Probed()
    # A worker has a copy of its own, whatever the factory returns.
    shares = not (has_data or options.get("env_workers") or options.get("workers"))
    with checking.watching_global_generators(), contextlib.ExitStack() as copies:
        for source in filter(None, (env, eval_env) if eval_env is not env else (env,)):
            copy = copies.enter_context(_opened(source))
            if source is env:
                num_envs = getattr(copy, "num_envs", 0)
                found = Probed(copy, spaces_of(copy), num_envs, stack_of(copy))
            found = found._replace(
                outlines={"env": outline(copy), **found.outlines, "eval_env": outline(copy)}
            )
            _check_spaces(copy, found.spaces)
            is_guarded = is_new and not options.get("eval_as_is")
            if is_guarded and source is not env and env is not None:
                check_same_interface(found.closed_env, copy)
            if not is_new or isinstance(source, Batched | pure.Env):
                continue
            trained_in = getattr(found.closed_env, "unwrapped", None)
            if shares and source is not env and copy.unwrapped is trained_in:
                raise InputError(checking.SAME_OBJECT)
            is_evaluated = source is eval_env
            twice = shares and is_evaluated and source is env
            if is_guarded:
                # Statistics also look like a memory of earlier episodes, so they are named first.
                check_statistics(copy)
            # What a one-life wrapper remembers is no matter, since evaluations turn it off.
            is_evaluated = is_evaluated and not aids.has_aids(copy)
            checking.check(source, copy, is_evaluated=is_evaluated, is_made_twice=twice)
            if source is env:
                if options.get("her"):
                    _check_goals(copy, options)
                if isinstance(found.spaces[1], _CHOICES) and not options.get("action_masks"):
                    with checking.watching_global_generators():
                        found = found._replace(offers_mask=trials.offers_mask(copy))
    return found


def check_actions(agent_space: gym.Space[object] | None, env_space: gym.Space[object]) -> None:
    if not _same_actions(agent_space, env_space):
        raise InputError(
            f"the agent acts in {_named(agent_space)}, but the environment in {_named(env_space)}"
        )


def check_dataset(
    dataset: Dataset, observation_space: gym.Space[object], action_space: gym.Space[object]
) -> None:
    rows: Tree = tree.map(lambda leaf: leaf.numpy(force=True), dataset.transitions)
    fitted("observations", tree.take(rows.obs, slice(1)), observation_space)
    fitted_actions(rows.action, action_space)


def _named(space: object) -> str:
    return f"{type(space).__name__}, a {space}" if hasattr(space, "actions") else str(space)


def _same_actions(own: gym.Space[object] | None, other: gym.Space[object]) -> bool:
    if (
        own is not None
        and type(own) is not type(other)
        and (hasattr(own, "actions") or hasattr(other, "actions"))
    ):
        return False
    if isinstance(own, gym.spaces.Box) and isinstance(other, gym.spaces.Box):
        # Unlike ==, this lets their dtypes differ.
        return own.shape == other.shape and np.allclose([own.low, own.high], [other.low, other.high])
    return own is None or own == other


def _opened(source: EnvSource) -> contextlib.AbstractContextManager[Any]:
    """A batched simulator may take long to make, and has its spaces already."""
    if isinstance(source, Batched):
        return contextlib.nullcontext(source)
    with checking.watching_global_generators():
        return contextlib.closing(make(source))


def _check_spaces(env: object, spaces: tuple[gym.Space[object] | None, gym.Space[object] | None]) -> None:
    observations, actions = spaces_of(env)
    shapes = [
        None if space is None else Observations(space).map(lambda leaf: str(leaf.shape))
        for space in (observations, spaces[0])
    ]
    if spaces[1] is not None and (shapes[0] != shapes[1] or not _same_actions(actions, spaces[1])):
        raise InputError(
            f"eval_env has the spaces {observations} and {actions}, but env has {spaces[0]} and {spaces[1]}"
        )


def _check_goals(env: gym.Env[object, object], options: Mapping[str, Any]) -> None:
    if options.get("frame_stack", 1) > 1:
        raise InputError("her cannot be combined with frame_stack, which would stack the goals too")
    check_goal_rewards(*checking.goal_steps(env))
