"""A pure environment whose every number can be worked out on paper."""

import numpy as np
import torch
from gymnasium.spaces import Box

import functional_rl as frl


def _reset(key, settings):
    state = torch.stack([frl.random.integers(key, (), 0, 16) / 16, torch.zeros((), device=key.device)])
    return state, state


def _step(state, action, key, settings):
    noise = frl.random.integers(key, (), 0, 4) / 32
    state = torch.stack([state[0] + settings["speed"] * action[0] + noise, state[1] + 1])
    return state, state, -state[0].abs(), state[0].abs() > 1


# It observes its place and its steps, and ends beyond -1 or 1, or after 4 steps.
SLIDE = frl.pure.Env(
    _reset, _step, Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,)), 4, {"speed": frl.Setting(0.5)}
)
NAME = "tests.pure.toys:SLIDE"
