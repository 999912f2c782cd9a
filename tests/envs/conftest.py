import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import functional_rl as frl


class Counter(gym.Env):
    """Observes its step count and a number drawn at reset, in one buffer if `reuse` is set."""

    observation_space = Box(0, np.inf, (2,), np.float64)
    action_space = Box(-1, 3, (1,))

    def __init__(self, length=3, terminates=False, reuse=False):
        self.length, self.terminates, self.reuse = length, terminates, reuse
        self.obs, self.received, self.closed = np.zeros(2), [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        self.received.append(action.copy())
        self.obs[0] += 1
        over = bool(self.obs[0] >= self.length)
        return self.observe(), 1.0, over and self.terminates, over and not self.terminates, {}

    def observe(self):
        return self.obs if self.reuse else self.obs.copy()

    def close(self):
        self.closed = True


@pytest.fixture
def counter():
    return Counter


VECTORS = {
    f"{vector.__name__}-{mode.name}": (vector, mode)
    for vector in (SyncVectorEnv, AsyncVectorEnv)
    for mode in AutoresetMode
}


@pytest.fixture(params=["plain", "workers", *VECTORS])
def open_envs(request):
    """Makes `Environments` of one kind after another from a factory, and closes them."""
    made = []

    def open_envs(factory, seeds=(0,), num_envs=2, **options):
        if request.param in VECTORS:
            vector, mode = VECTORS[request.param]
            # Importing TorchRL makes spawn the default, and each worker would then import torch anew.
            context = {"context": "fork"} if vector is AsyncVectorEnv else {}
            envs = frl.envs.Environments(
                lambda: vector([factory] * num_envs, autoreset_mode=mode, **context), seeds, **options
            )
        else:
            workers = request.param == "workers"
            envs = frl.envs.Environments(factory, seeds, num_envs=num_envs, workers=workers, **options)
        made.append(envs)
        return envs

    open_envs.has_filler = request.param.endswith("NEXT_STEP")
    yield open_envs
    for envs in made:
        envs.close()


@pytest.fixture
def collect():
    """Steps a policy that takes each member's state as its action. Leaves lead with [T, P, N]."""

    def collect(envs, steps, *, state=None, seeds=None, uniform=False, **parts):
        def explore(state, carry, obs, key):
            return state[:, None].expand(*envs.shape, *state.shape[1:]), (), carry

        many = frl.Agent(None, None, None, **{"explore": explore, **parts}, updates_per_call=1)
        state = torch.zeros(envs.shape[0], 1) if state is None else state
        keys = torch.stack([frl.key(seed) for seed in seeds or range(envs.shape[0])])
        collector = frl.envs.Collector(many, envs, keys)
        with frl.disable_jit():
            taken, valid = zip(*[collector.step(state, uniform=uniform) for _ in range(steps)], strict=True)
        return frl.tree.stack(taken), torch.from_numpy(np.stack(valid)), collector

    return collect
