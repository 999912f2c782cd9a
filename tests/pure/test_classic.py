"""The classic tasks against Gymnasium's, whose state is float64, so each step starts from a shared state."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl.core.settings import resolve
from functional_rl.envs.pure import ENVS

# The lowest and highest states, which reach the walls, the speed limits and the ends of episodes.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Pendulum-v1": ([-7, -8], [7, 8]),
    "Acrobot-v1": ([-3.1, -3.1, -4, -8], [3.1, 3.1, 4, 8]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
CHANGED = {
    "CartPole-v1": (
        {"gravity": 3.0, "force": 4.0, "dt": 0.03},
        {"gravity": 3.0, "force_mag": 4.0, "tau": 0.03},
    ),
    "Pendulum-v1": ({"gravity": 3.0, "mass": 2.0, "length": 0.7}, {"g": 3.0, "m": 2.0, "l": 0.7}),
    "Acrobot-v1": (
        {"upper_mass": 2.0, "lower_mass": 0.5, "inertia": 1.5, "dt": 0.1},
        {"LINK_MASS_1": 2.0, "LINK_MASS_2": 0.5, "LINK_MOI": 1.5, "dt": 0.1},
    ),
    "MountainCar-v0": ({"gravity": 0.002, "force": 0.003}, {"gravity": 0.002, "force": 0.003}),
    "MountainCarContinuous-v0": ({"force": 0.003}, {"power": 0.003}),
}


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_each_step_equals_gymnasiums(name, changed):
    ours, theirs = ENVS[f"frl/{name}"](), gym.make(name).unwrapped
    settings, attributes = CHANGED[name] if changed else ({}, {})
    vars(theirs).update(attributes)
    theirs.action_space.seed(0)
    states = np.random.default_rng(0).uniform(*STATES[name], (400, len(STATES[name][0]))).astype(np.float32)
    # Continuous actions go beyond their bounds too.
    actions = np.array([theirs.action_space.sample() for _ in states])
    actions = actions * 1.5 if actions.dtype.kind == "f" else actions
    expected = []
    for state, action in zip(states, actions, strict=True):
        theirs.reset(seed=0)
        theirs.state = state.astype(float)
        expected.append(theirs.step(action)[:3])

    def step(state, action):
        return tuple(
            map(torch.as_tensor, ours.step(state, action, frl.key(0), resolve(ours.settings, settings)))
        )

    _, *found = torch.vmap(step)(torch.tensor(states), torch.tensor(actions))
    for got, wanted in zip(found, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(got, np.array(wanted), rtol=2e-5, atol=2e-5)
    assert found[2].any() == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", STATES)
def test_spaces_time_limit_and_first_states_are_gymnasiums(name):
    ours, theirs = ENVS[f"frl/{name}"](), gym.make(name)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_steps == theirs.spec.max_episode_steps
    first = torch.vmap(ours.begin, (0, None))(frl.split(frl.key(0), 2000), resolve(ours.settings, {})).obs
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    levels, spread = [0, 0.25, 0.75, 1], np.ptp(expected, axis=0)
    assert (abs(np.quantile(first, levels, 0) - np.quantile(expected, levels, 0)) <= 0.06 * spread).all()
