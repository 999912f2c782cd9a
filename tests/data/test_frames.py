"""A replay that keeps each frame once must give what one of whole observations gives."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import functional_rl as frl
from functional_rl import testing
from functional_rl.data.replay.frames import FramedPrioritizedReplay, FramedReplay
from functional_rl.run import replays
from tests.run.toys import Crash, results, stopped, toy, train

KEYS = frl.split(frl.key(0), 2)


class Noise(gym.Env):
    observation_space = Box(0, 255, (16, 16), np.uint8)
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 2 * self.length)
        return self.np_random.integers(0, 256, (16, 16), np.uint8), {}

    def step(self, action):
        self.left -= 1
        return (
            self.np_random.integers(0, 256, (16, 16), np.uint8),
            float(action[0]),
            False,
            self.left == 0,
            {},
        )


def with_a_vector(env):
    space = Dict(left=env.observation_space, right=env.observation_space, sum=Box(0, np.inf, ()))
    return gym.wrappers.TransformObservation(
        env, lambda x: {"left": x, "right": 255 - x, "sum": x.sum()}, space
    )


def steps_of(make, count):
    with frl.envs.Environments(make, [0, 1], num_envs=2) as envs:
        obs = envs.reset()
        for _ in range(count):
            out = envs.step(np.zeros((2, 2, 1), np.float32))
            before, after = (envs.as_tree(x, torch.device("cpu")) for x in (obs, out.next_obs))
            reward, terminated, truncated = map(torch.tensor, out[2:5])
            yield frl.Transition(before, torch.zeros(2, 2, 1), reward.float(), terminated, after, truncated)
            obs = out.obs


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize(("stack", "wrap"), [(1, lambda env: env), (3, lambda env: env), (3, with_a_vector)])
@pytest.mark.parametrize(
    ("framed", "plain"),
    [(FramedReplay, frl.data.Replay), (FramedPrioritizedReplay, frl.data.PrioritizedReplay)],
)
def test_samples_are_the_same_through_wraps_and_growth(framed, plain, stack, wrap, length):
    def make():
        return gym.wrappers.FrameStackObservation(wrap(Noise(length)), stack) if stack > 1 else Noise(length)

    steps, draw = list(steps_of(make, 70)), np.random.default_rng(0)
    pair = framed(steps[0], 50, stack=stack, n_step=2), plain(steps[0], 50, n_step=2)
    first_size = pair[0]._frames.shape[1]
    for index, step in enumerate(steps):
        valid = draw.random((2, 2)) > 0.1 * bool(index)
        for replay in pair:
            replay.add(step, valid)
        if index % 7 == 0:
            testing.assert_trees_equal(*(replay.sample(KEYS, (200,)) for replay in pair))
    assert length > 1 or pair[0]._frames.shape[1] > first_size


def test_a_row_of_four_frames_takes_little_more_than_one():
    steps = list(steps_of(lambda: gym.wrappers.FrameStackObservation(Noise(20), 4), 600))
    replay = FramedReplay(steps[0], 1000, stack=4)
    for step in steps:
        replay.add(step)
    assert replay._frames.nbytes / (2 * 1000 * 16 * 16) < 1.2


@pytest.mark.parametrize(
    "options", [{}, {"prioritized": True, "n_step": 2, "replay_dir": "rows", "jit": True}]
)
@pytest.mark.slow_unless("options0")
def test_a_run_is_the_same_resumes_exactly_and_saves_its_replay(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    options = {"frame_stack": 2, "replay_size": 9, "steps": 36, "save_replay": True, **options}
    train(tmp_path / "whole", env=Noise, **options)
    with stopped(23, Crash):
        train(tmp_path / "pieces", env=Noise, **options)
    assert list((tmp_path / "pieces").glob("checkpoint/*frames*"))
    frl.resume(tmp_path / "pieces", toy(), Noise, quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")
    monkeypatch.setattr(replays, "is_framed", lambda *_: False)
    train(tmp_path / "plain", env=Noise, **options)
    assert results(tmp_path / "plain") == results(tmp_path / "whole")
    saved = (
        frl.data.load_dataset(tmp_path / x / "replay-1-step-36.npz").transitions for x in ("pieces", "plain")
    )
    testing.assert_trees_equal(*saved)
