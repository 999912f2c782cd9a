"""A folder that holds a sweep of Python objects refuses other ones."""

import gymnasium as gym
import pytest
import torch

import functional_rl as frl
from tests.run.toys import Walk


def sweep(out, env=Walk, **parts):
    agent = frl.agents.td3(Walk.observation_space, Walk.action_space, hidden=(2,), **parts)
    tiny = {"warmup": 4, "batch_size": 2, "eval_episodes": 1, "jit": False, "quiet": True}
    return frl.sweep(agent, env, steps=6, out=out, **tiny).returns


def scaled(factor):
    return lambda prediction, target: factor * frl.ops.mse(prediction, target)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"critic_loss": frl.ops.huber}),
        ({"critic_loss": scaled(1.0)}, {"critic_loss": scaled(2.0)}),
        (
            {"critic_loss": lambda *x: scaled(torch.tensor(1.0))(*x)},
            {"critic_loss": lambda *x: scaled(torch.tensor(2.0))(*x)},
        ),
        ({}, {"optimizer": frl.optim.adam(eps=1e-3)}),
        ({}, {"exploration": frl.exploration.gaussian(frl.schedules.linear(1.0, 0.0, 9))}),
    ],
)
def test_the_same_objects_go_on_and_others_are_refused(tmp_path, first, second):
    assert sweep(tmp_path, **first) == sweep(tmp_path, **first)
    with pytest.raises(frl.InputError, match=r"its agent now (learns|explores) differently"):
        sweep(tmp_path, **second)


def test_other_operators_for_the_same_numbers_are_the_same_agent(tmp_path):
    assert sweep(tmp_path) == sweep(tmp_path, critic_loss=scaled(1.0))


def test_another_environment_is_refused(tmp_path):
    sweep(tmp_path)
    with pytest.raises(frl.InputError, match="its environment now has the time limit 2"):
        sweep(tmp_path, env=lambda: gym.wrappers.TimeLimit(Walk(), 2))
