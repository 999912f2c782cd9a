import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.envs import BitFlippingEnv

import functional_rl as frl
from tests.run.toys import Crash, results, stopped, train

KEYS = frl.split(frl.key(0), 2)


class Tagged(gym.Env):
    """The goal that it has achieved is its episode's own number, and the step in that."""

    observation_space = Dict({name: Box(-1, 1e6, (2,)) for name in ("achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.steps = self.np_random.integers(10**6), 0
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": np.float32([self.tag, self.steps]), "desired_goal": np.float32([-1, -1])}

    def step(self, action):
        self.steps += 1
        obs, is_over = self.observe(), self.steps == 2 + self.tag % 4
        return (
            obs,
            self.compute_reward(*obs.values(), {}),
            is_over and self.tag % 2,
            is_over and not self.tag % 2,
            {},
        )

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 1]


class Moody(Tagged):
    def compute_reward(self, achieved, desired, info):
        return self.tag * super().compute_reward(achieved, desired, info)


def filled(make, steps, capacity, compute_reward, **options):
    with frl.envs.Environments(make, [0, 1], num_envs=3) as envs, frl.disable_jit():
        recipe = frl.agents.ddpg if isinstance(envs.action_space, Box) else frl.agents.dqn
        many = frl.population(recipe(envs.observation_space, envs.action_space, hidden=(2,)))
        collector, state = frl.envs.Collector(many, envs, KEYS), many.init(KEYS)
        replay = frl.data.HindsightReplay(collector.example(state), capacity, compute_reward, **options)
        for _ in range(steps):
            replay.add(*collector.step(state, uniform=True))
            yield replay


@pytest.mark.parametrize("capacity", [7, 40])
@pytest.mark.parametrize(
    "make", [Tagged, lambda: SyncVectorEnv([Tagged] * 3)], ids=["plain", "with filler steps"]
)
def test_a_new_goal_is_from_then_or_later_in_the_same_episode(make, capacity):
    for replay in filled(make, 40, capacity, Tagged().compute_reward):
        batch = frl.tree.map(lambda x: x.flatten(0, 2), replay.sample(KEYS, (2, 100)))
        (tag, step), goal = batch.next_obs["achieved_goal"].T, batch.obs["desired_goal"]
        assert torch.equal(goal, batch.next_obs["desired_goal"])
        assert ((goal[:, 0] == -1) | ((goal[:, 0] == tag) & (goal[:, 1] >= step))).all()
        assert torch.equal(batch.reward, -(goal[:, 1] - step).abs())
        assert torch.equal(batch.terminated | batch.truncated, step == 2 + tag % 4)
    assert (goal[:, 0] != -1).any() and (replay.storage.obs["desired_goal"] == -1).all()


def test_the_share_is_as_asked_and_each_later_step_is_as_likely():
    *_, replay = filled(Tagged, 400, 1200, Tagged().compute_reward, share=0.6)
    batch = replay.sample(KEYS, (40_000,))
    (tag, step), goal = batch.next_obs["achieved_goal"].unbind(-1), batch.obs["desired_goal"][..., 1]
    assert (goal != -1).float().mean() == pytest.approx(0.6, abs=0.01)
    counts = goal[(tag % 4 == 3) & (step == 2) & (goal != -1)].long().bincount()[2:]
    assert (counts / counts.sum()).tolist() == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize(
    "single",
    [
        None,
        lambda a, b, info: -float(np.any(a != b)),
        lambda a, b, info: -1 if any(a[i] != b[i] for i in range(3)) else 0,
    ],
)
def test_rewards_are_those_of_stable_baselines_bit_flipping(single):
    env = BitFlippingEnv(3, max_steps=4)
    compute = single or env.compute_reward
    *_, replay = filled(lambda: BitFlippingEnv(3, max_steps=4), 20, 40, compute)
    batch = frl.tree.map(lambda x: x.flatten(0, 1).numpy(), replay.sample(KEYS, (100,)))
    pairs = zip(batch.next_obs["achieved_goal"], batch.obs["desired_goal"], strict=True)
    assert batch.reward.tolist() == [env.compute_reward(a, b, {}).item() for a, b in pairs]
    assert set(batch.reward) == {-1, 0}


@pytest.mark.parametrize("name", ["td3", "sac"])
@pytest.mark.slow_unless("sac")
def test_a_run_resumes_exactly(tmp_path, name):
    recipe = frl.Recipe(name, {"hidden": [2]})
    options = {
        "her": True,
        "num_envs": 2,
        "warmup": 6,
        "batch_size": 8,
        "replay_size": 12,
        "utd": 0.5,
        "steps": 30,
    }
    train(tmp_path / "whole", recipe, Tagged, jit=name == "td3", **options)
    with stopped(22, Crash):
        train(tmp_path / "pieces", recipe, Tagged, jit=name == "td3", **options)
    frl.resume(tmp_path / "pieces", env=Tagged, quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


def test_no_goal_comes_from_beyond_an_episode_that_was_lost():
    class Files(list):
        def write(self, kind, tensors):
            self.append(frl.tree.named_leaves(frl.tree.map(torch.clone, tensors)))
            return len(self) - 1

        read = list.__getitem__

    *_, replay = filled(Tagged, 1, 60, Tagged().compute_reward)
    replay.end_episodes(np.ones((2, 3), bool))
    *_, other = filled(Tagged, 9, 60, Tagged().compute_reward)
    for row in range(12, 27, 3):
        replay.add(frl.tree.map(lambda x, row=row: x[:, row : row + 3], other._ring().rows))
    example = frl.tree.map(lambda x: x[:, :3], other._ring().rows)
    restored, files = frl.data.HindsightReplay(example, 60, Tagged().compute_reward), Files()
    restored.restore(files, replay.snapshot(files))
    frl.testing.assert_trees_equal(restored.draw(KEYS, (500,)), drawn := replay.draw(KEYS, (500,)))
    first = drawn[drawn[..., 0] % 60 < 3]
    assert ((first[:, 1] == first[:, 0]) | (first[:, 1] == -1)).all()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "method compute_reward"),
        ("frl/Pendulum-v1", {}, "needs a Gymnasium environment"),
        (
            lambda: gym.wrappers.TransformReward(Tagged(), lambda x: x / 2),
            {"eval_env": Tagged},
            "two kinds of reward",
        ),
        (Moody, {}, "depend on the goals alone"),
        (Tagged, {"frame_stack": 2}, "frame_stack"),
        (Tagged, {"n_step": 2}, "without prioritized or n_step"),
    ],
)
def test_what_hindsight_cannot_serve_is_refused(tmp_path, env, options, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, frl.Recipe("td3"), env, her=True, **options)
    assert not list(tmp_path.iterdir())
