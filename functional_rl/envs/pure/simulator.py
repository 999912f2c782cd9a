"""`PureSimulator`: a pure environment as the training loop takes it."""

from collections.abc import Mapping, Sequence
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import random
from functional_rl._base.errors import InputError
from functional_rl.core.protocols import Choice, Saved, Simulated
from functional_rl.envs.outside import DiscreteParts
from functional_rl.envs.pure import worlds
from functional_rl.envs.pure.environment import Env
from functional_rl.training.acting import WORLD_STREAM
from functional_rl.tree import Tree


class PureSimulator:
    """`num_envs` copies for each member. If it `is_checked`, it notes observations outside their space."""

    _READ_WHEN_TRACED = ("_env", "_parts")
    buffers = None

    def __init__(self, env: Env, num_envs: int, signals: tuple[str, ...], *, is_checked: bool) -> None:
        self.in_python: Mapping[str, str] = {}
        self._env, self._num_envs, self.signals = env, num_envs, signals
        self._parts = DiscreteParts(env.observation_space) if is_checked else None

    def reset(self, keys: Tensor, settings: Sequence[Mapping[str, SupportsFloat]] = ()) -> worlds.World:
        """`settings` are each member's, among which may be the environment's."""
        given = worlds.signals_of(self._env, keys.device) if self.signals else ()
        if not set(self.signals) <= set(given):
            raise InputError(
                f"the agent needs the signal {min(set(self.signals) - set(given))!r}, but the environment's "
                f"step gives {', '.join(given) or 'none'}; return a dict of them as its fifth result"
            )
        constants = worlds.constants(self._env, settings or [{}] * len(keys), keys.device)
        own_keys = random.split(random.fold_in(keys, WORLD_STREAM), self._num_envs)
        world = worlds.reset_all(self._env, own_keys, constants)
        return (
            world._replace(outside=self._parts.nothing_found(len(keys), keys.device))
            if self._parts
            else world
        )

    def shown(self, world: worlds.World) -> tuple[Tree, Tensor]:
        return world.episodes.obs, world.episodes.steps == 0

    def step(self, world: worlds.World, choice: Choice, steps: Tensor) -> tuple[worlds.World, Simulated]:
        world, outcome = worlds.advanced(self._env, world, choice.action, steps)
        if self._parts and isinstance(world.outside, Tensor):
            found = self._parts.noted(self._parts.noted(world.outside, choice.obs), outcome.next_obs)
            world = world._replace(outside=found)
        signals = torch.stack([outcome.signals[name] for name in self.signals], -1) if self.signals else ()
        return world, Simulated(*outcome[:4], signals)

    def check(self, world: worlds.World, numbers: Sequence[int]) -> None:
        if self._parts and isinstance(world.outside, Tensor):
            self._parts.refuse(world.outside, numbers)

    def take_infos(self, episodes: NDArray[np.float64]) -> Mapping[str, Sequence[str]]:
        return {}

    def snapshot(self, world: worlds.World) -> tuple[Tree, Saved]:
        return world._replace(outside=()), {}

    def restore(self, saved: Saved, steps: int) -> NDArray[np.bool_]:
        return np.zeros((len(saved["returns"]), self._num_envs), bool)
