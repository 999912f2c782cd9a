"""Puts an environment's action mask into its observations, wherever it keeps it."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import optree
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from functional_rl.errors import InputError
from functional_rl.spaces import MASK, actions_of, bounds_of, counts_of, with_entries


class MaskReader:
    """Finds and checks the masks for one action space."""

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self._counts = counts_of(actions_of(action_space))
        self._is_inside = isinstance(observation_space, Dict) and MASK in observation_space.spaces
        added = {MASK: MultiBinary(sum(self._counts))}
        self.space = observation_space if self._is_inside else Dict(with_entries(observation_space, **added))

    def added(self, obs: Any, info: Any, env: Any, ended: bool) -> Any:
        """Nothing is chosen where an episode has ended, so there the mask may be empty or absent."""
        size = sum(self._counts)
        if self._is_inside:
            mask = np.ravel(obs[MASK])[-size:]
        elif isinstance(info, Mapping) and MASK in info:
            mask = info[MASK]
        elif env is not None and env.has_wrapper_attr("action_masks"):
            mask = env.get_wrapper_attr("action_masks")()
        elif ended:
            mask = np.ones(size)
        else:
            raise InputError(
                f"action_masks needs an entry {MASK} in the observation or in info, or a method "
                "action_masks()"
            )
        mask = (np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)) != 0
        if len(mask) != size:
            raise InputError(f"an action mask must have {size} entries, one for each choice, got {len(mask)}")
        if not ended and not np.logical_or.reduceat(mask, np.cumsum([0, *self._counts[:-1]])).all():
            raise InputError(f"its action mask allows no action, at the observation {obs!r:.200}")
        return obs if self._is_inside else with_entries(obs, **{MASK: mask.astype(np.int8)})


class WithMasks(gym.Wrapper[Any, Any, Any, Any]):
    """`agent_space` is what the agent is built for."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._reader = MaskReader(env.observation_space, env.action_space)
        self.agent_space, self.observation_space = env.observation_space, self._reader.space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._reader.added(obs, info, self.env, False), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = self._reader.added(obs, info, self.env, bool(terminated or truncated))
        return obs, reward, terminated, truncated, info


def allowed_action(env: Any, obs: Any, generator: np.random.Generator) -> Any:
    """A random action that the mask in `obs` allows, or any action where there is no mask to obey.

    `env` is a plain environment, a `Team` or a vector environment. It never raises for a bad mask: the run
    reports that.
    """
    space = copy.deepcopy(env.action_space)
    space.seed(int(generator.integers(1 << 31)))
    action = space.sample()
    one = getattr(env, "single_action_space", getattr(env, "player_actions", space))
    is_discrete = isinstance(one, Discrete | MultiDiscrete | MultiBinary)
    if not is_discrete or not isinstance(obs, Mapping) or MASK not in obs:
        return action
    low, high = (np.broadcast_to(x, one.shape).astype(np.int64).ravel() for x in bounds_of(one))
    counts, chosen = high - low + 1, np.array(action).reshape(-1, len(low))
    parts = optree.tree_leaves(obs[MASK]) if isinstance(obs[MASK], tuple) else [obs[MASK]]
    masks = np.concatenate([np.atleast_1d(part) for part in parts], -1)
    if not masks.size or masks.size % (len(chosen) * counts.sum()):
        return action
    # With stacked frames, the last one counts.
    masks = masks.reshape(len(chosen), -1, counts.sum())[:, -1] > 0
    for row, mask in zip(chosen, masks, strict=True):
        for entry, allowed in enumerate(np.split(mask, counts.cumsum()[:-1])):
            if allowed.any():
                row[entry] = low[entry] + generator.choice(np.flatnonzero(allowed))
    return chosen.reshape(np.shape(action))[()]
