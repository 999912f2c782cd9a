"""Whatever an environment's spaces, types and episode ends, a run stores what the environment did."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import functional_rl as frl
from functional_rl.envs.host.environments import SEEDS_PER_STREAM
from functional_rl.run import runner
from tests.run.toys import train

REWARDS = [float, int, np.float32, np.float64, np.int64, lambda x: np.array([x]), np.array, torch.tensor]
FLAGS = [bool, np.bool_, int, np.array]


def pick(draw, choices):
    return choices[draw.integers(len(choices))]


def observation_space(draw, depth=2):
    shape = pick(draw, [(), (1,), (3,), (2, 2), (1, 2, 1)])
    leaves = [
        lambda: Box(
            0, 100, shape, pick(draw, [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64])
        ),
        lambda: Box(0, 1, shape, bool),
        lambda: Discrete(4, start=pick(draw, [0, -2, 5])),
        lambda: MultiDiscrete([2, 3]),
        lambda: MultiBinary(3),
    ]
    nested = [
        lambda: Dict([(name, observation_space(draw, depth - 1)) for name in "zam"[: draw.integers(1, 4)]]),
        lambda: Tuple([observation_space(draw, depth - 1) for _ in range(2)]),
    ]
    return pick(draw, leaves + nested * depth)()


def numbers(value):
    """Dicts in the order of their names, as float32 would hold them."""
    if isinstance(value, dict | tuple):
        parts = [value[name] for name in sorted(value)] if isinstance(value, dict) else value
        return [x for part in parts for x in numbers(part)]
    return np.asarray(value, np.float32).flatten().tolist()


class Anything(gym.Env):
    """It writes each step of training to a file, which a worker process can do too."""

    def __init__(self, kind, folder):
        draw, self.folder = np.random.default_rng(kind), folder
        self.observation_space = observation_space(draw)
        self.action_space = pick(
            draw, [Discrete(3), Discrete(2, start=-1), Box(-1, 2, (2,)), Box(0, 5, (1,), np.float64)]
        )
        self.reward, self.flag, self.ending = (
            pick(draw, REWARDS),
            pick(draw, FLAGS),
            pick(draw, [0.1, 0.5, 0.9]),
        )
        self.form, self.buffers = pick(draw, ["as sampled", "lists", "reused", "other order"]), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.shown = numbers(obs := self.observation_space.sample())
        return self.shaped(obs)

    def shaped(self, x, place=()):
        if isinstance(x, dict):
            return {
                name: self.shaped(x[name], (*place, name))
                for name in sorted(x, reverse=self.form == "other order")
            }
        if isinstance(x, tuple):
            return tuple(self.shaped(part, (*place, i)) for i, part in enumerate(x))
        if self.form == "reused":
            self.buffers.setdefault(place, np.array(x))[...] = x
            return self.buffers[place]
        return np.asarray(x).tolist() if self.form == "lists" else x

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.path = self.folder / str(seed)
            self.path.write_text("")
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        before, obs, reward = self.shown, self.observe(), int(self.np_random.integers(-9, 9))
        ended = (self.np_random.random(2) < self.ending).tolist()
        with self.path.open("a") as file:
            print(
                json.dumps([before, numbers(action), [reward], ended[:1], self.shown, ended[1:]]), file=file
            )
        info = pick(self.np_random, [{}, {"winner": None}, {"winner": 1, "local": lambda: 0}])
        return obs, self.reward(reward), *map(self.flag, ended), info


@pytest.mark.parametrize("kind", range(40))
@pytest.mark.slow_unless("^1?[0-5]$")
def test_the_stored_steps_are_the_environments_own(tmp_path, monkeypatch, kind):
    stored = []
    monkeypatch.setattr(runner, "save_replay", lambda replay, *_: stored.append(replay._ring().rows))
    is_discrete = isinstance(Anything(kind, tmp_path).action_space, Discrete)
    recipe = frl.Recipe("dqn" if is_discrete else "ddpg", {"hidden": [2]})
    options = {
        "steps": 12,
        "num_envs": 2,
        "warmup": 10,
        "batch_size": 2,
        "checkpoint_every": 0,
        "save_replay": True,
    }
    for workers in (0, 3):
        train(
            tmp_path / f"run-{workers}", recipe, lambda: Anything(kind, tmp_path), workers=workers, **options
        )
        for member, env in np.ndindex(2, 2):
            own = (tmp_path / str(2 * member * SEEDS_PER_STREAM + env)).read_text().splitlines()
            steps = [frl.tree.take(frl.tree.take(stored[-1], member), row) for row in range(env, 12, 2)]
            assert [list(map(numbers, step[:6])) for step in steps] == list(map(json.loads, own))
