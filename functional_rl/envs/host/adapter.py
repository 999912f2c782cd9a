"""`PureAsGymnasium`: a pure environment where a Gymnasium one is expected. It runs eagerly, and slowly."""

import gymnasium as gym
import torch

from functional_rl import random, tree
from functional_rl.core.settings import resolve
from functional_rl.envs.pure import Env
from functional_rl.tree import Tree


class PureAsGymnasium(gym.Env[Tree, Tree]):
    """It has the default of each setting."""

    def __init__(self, pure: Env) -> None:
        self.pure, self._settings = pure, resolve(pure.settings, {})
        self.observation_space, self.action_space = pure.observation_space, pure.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Tree, dict[str, object]]:
        super().reset(seed=seed)
        self._episode = self.pure.begin(self._key(), self._settings)
        return _arrays(self._episode.obs), {}

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, object]]:
        self._episode, out = self.pure.advance(
            self._episode, torch.as_tensor(action), self._key(), self._settings
        )
        info: dict[str, object] = {name: float(x) for name, x in dict(out.signals).items()}
        return _arrays(out.next_obs), float(out.reward), bool(out.terminated), bool(out.truncated), info

    def _key(self) -> torch.Tensor:
        return random.key(int(self.np_random.integers(1 << 63)))


def _arrays(obs: Tree) -> Tree:
    return tree.map(lambda x: x.numpy().copy(), obs)
