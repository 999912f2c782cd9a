"""Every step that hindsight stores was paid what `compute_reward` gives."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import functional_rl as frl
from tests.run.toys import train

OPTIONS = {"her": True, "steps": 12, "warmup": 10, "batch_size": 2, "seeds": 1}
TD3 = frl.Recipe("td3", {"hidden": [2]})


class Walk(gym.Env):
    """It pays 1 at step 8, less a toll from step 7 on that only `info` shows."""

    observation_space = Dict({name: Box(0, 10, (1,)) for name in ("achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (1,))

    def __init__(self, toll=0):
        self.toll = toll

    def observe(self):
        return {"achieved_goal": np.float32([self.x]), "desired_goal": np.float32([8])}

    def compute_reward(self, achieved, goal, info):
        return float(achieved[0] == goal[0]) - info.get("toll", 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0
        return self.observe(), {}

    def step(self, action):
        self.x += 1
        obs, info = self.observe(), {"toll": self.toll * (self.x > 6)}
        return obs, self.compute_reward(*obs.values(), info), False, self.x == 10, info


class Scaled(gym.RewardWrapper):
    def reward(self, reward):
        return 10 * reward

    def compute_reward(self, *goals_and_info):
        return 10 * self.env.compute_reward(*goals_and_info)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            lambda: gym.wrappers.TransformReward(Walk(), lambda x: x / 2),
            "paid 0.5, but compute_reward gives 1",
        ),
        (lambda: gym.wrappers.ClipReward(Walk(), -1, 0), "paid 0, but compute_reward gives 1"),
        (lambda: Walk(5), "paid -5, but compute_reward gives 0"),
    ],
)
def test_a_late_mismatch_stops_the_run_and_its_folder_resumes(tmp_path, env, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, TD3, env, eval_env=Walk, **OPTIONS)
    with pytest.raises(frl.InputError, match=message):
        frl.resume(tmp_path, env=env, eval_env=Walk, quiet=True)


def test_a_wrapper_with_its_own_compute_reward_is_served(tmp_path):
    assert train(tmp_path, TD3, lambda: Scaled(Walk()), eval_env=Walk, **OPTIONS).state.step.all()


def add(compute_reward, achieved, goals, paid, earlier=None, valid=None):
    def obs(goals):
        return {
            "achieved_goal": torch.tensor(achieved[None]).float(),
            "desired_goal": torch.tensor(goals[None]).float(),
        }

    flag = torch.zeros(1, len(paid), dtype=torch.bool)
    before = obs(goals if earlier is None else earlier)
    step = frl.Transition(before, flag.long(), torch.tensor(paid[None]).float(), flag, obs(goals), flag)
    frl.data.HindsightReplay(step, 2 * len(paid), compute_reward).add(step, valid)


def distance(achieved, goal, info=None):
    return np.linalg.norm(achieved - goal, axis=-1)


@pytest.mark.parametrize("reward", [distance, lambda a, b, info: -1.0 * (distance(a, b) > 0.05)])
def test_rounding_to_float32_is_no_mismatch(reward):
    generator = np.random.default_rng(0)
    goals, ways = generator.normal(size=(2, 40, 3)) * [[[100]], [[1]]]
    achieved = goals + 0.05 * ways / distance(ways, 0)[:, None]
    paid = reward(achieved, goals, {})
    assert not np.allclose(paid, reward(np.float32(achieved), np.float32(goals), {}), 1e-4, 1e-6)
    add(reward, achieved, goals, paid)
    with pytest.raises(frl.InputError, match="two kinds of reward"):
        add(reward, achieved, goals, paid - 0.01)


def test_filler_rows_and_a_goal_that_has_just_changed_are_no_mismatch():
    achieved, old, new = np.zeros((2, 1)), np.ones((2, 1)), np.full((2, 1), 3.0)
    add(distance, achieved, new, np.array([1.0, 3.0]), earlier=old)
    add(distance, achieved, new, np.array([0.0, 3.0]), valid=np.array([[False, True]]))
    with pytest.raises(frl.InputError, match="paid 0, but compute_reward gives 3"):
        add(distance, achieved, new, np.array([0.0, 3.0]), earlier=old)
