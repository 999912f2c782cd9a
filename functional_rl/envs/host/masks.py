"""Puts an environment's action mask into its observations, wherever it keeps it."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import optree
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array
from functional_rl.spaces import (
    MASK,
    MASK_RULE,
    actions_of,
    bounds_of,
    check_mask_parts,
    counts_of,
    with_entries,
)
from functional_rl.tree import Tree


class MaskReader:
    """Finds and checks the masks for one action space."""

    def __init__(self, observation_space: gym.Space[object], action_space: gym.Space[object]) -> None:
        self._counts = counts_of(actions_of(action_space))
        self._size, self._starts = sum(self._counts), np.cumsum([0, *self._counts[:-1]])
        self._is_inside = isinstance(observation_space, Dict) and MASK in observation_space.spaces
        added = {MASK: MultiBinary(self._size)}
        self.space = observation_space if self._is_inside else Dict(with_entries(observation_space, **added))

    def added(self, obs: Tree, info: Tree, ask: Callable[[], Tree], ended: bool) -> Tree:
        """The observation with its own mask, or else that of `info`, or else what `ask()` returns.

        Nothing is chosen where an episode has ended, so there the mask may be empty or absent.
        """
        if self._is_inside:
            given = obs[MASK]
        elif isinstance(info, Mapping) and MASK in info:
            given = info[MASK]
        else:
            given = ask()
        if given is None and not ended:
            raise InputError(
                f"action_masks needs an entry {MASK} in the observation or in info, or a method "
                "action_masks()"
            )
        mask = np.ones(self._size, bool) if given is None else self._allowed(given, ended)
        if not ended and not np.logical_or.reduceat(mask, self._starts).all():
            raise InputError(
                f"its action mask allows no action, at the observation {obs!r:.200}. {MASK_RULE}"
            )
        return obs if self._is_inside else with_entries(obs, **{MASK: mask.astype(np.int8)})

    def _allowed(self, given: Tree, ended: bool) -> Any:
        numbers = self._flat(given)
        if numbers.dtype.kind == "b":
            return numbers
        # NaN fails both comparisons.
        if numbers.min() >= 0 and (numbers.dtype.kind != "f" or numbers.max() < np.inf):
            return numbers != 0
        if not ended:
            raise InputError(f"its action mask is {numbers!s:.200}. {MASK_RULE}")
        return np.zeros(self._size, bool)

    def _flat(self, given: Tree) -> Array:
        parts = _parts_of(given)
        if not parts or any(part.dtype.kind not in "biuf" for part in parts):
            raise InputError(f"an action mask must be an array or a tuple of arrays, got {given!r:.200}")
        total = sum(part.size for part in parts)
        if self._is_inside and total > self._size and all(part.ndim for part in parts):
            # With stacked frames, the last one counts.
            parts = [part[-1] for part in parts]
        sizes = [part.size for part in parts]
        if sum(sizes) != self._size:
            raise InputError(
                f"an action mask must have {self._size} entries, one for each choice, got {total}"
            )
        check_mask_parts(sizes, self._counts)
        return parts[0].ravel() if len(parts) == 1 else np.concatenate(parts, None)


def _parts_of(mask: Tree) -> list[Array]:
    """The arrays of a mask. Gymnasium's masks for a MultiDiscrete are tuples, nested as its shape is."""
    if isinstance(mask, tuple) or (isinstance(mask, list) and mask and not np.isscalar(mask[0])):
        return [part for inner in mask for part in _parts_of(inner)]
    return [np.asarray(mask)]


class WithMasks(gym.Wrapper[Tree, Tree, Tree, Tree]):
    """`agent_space` is what the agent is built for."""

    def __init__(self, env: gym.Env[Tree, Tree]) -> None:
        super().__init__(env)
        self._reader = MaskReader(env.observation_space, env.action_space)
        self.agent_space, self.observation_space = env.observation_space, self._reader.space

    def _ask(self) -> Tree:
        has_method = self.env.has_wrapper_attr("action_masks")
        return self.env.get_wrapper_attr("action_masks")() if has_method else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Tree, dict[str, object]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._reader.added(obs, info, self._ask, False), info

    def step(self, action: Tree) -> tuple[Tree, SupportsFloat, bool, bool, dict[str, object]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = self._reader.added(obs, info, self._ask, bool(terminated or truncated))
        return obs, reward, terminated, truncated, info


def allowed_action(env: Any, obs: Tree, generator: np.random.Generator) -> Tree:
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
