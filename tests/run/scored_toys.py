"""Environments whose returns can be worked out on paper, and wrappers for them."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from tests.run import toys

HERE = "tests.run.scored_toys"


class Game(gym.Env):
    """Three lives of two steps. Each step pays 20, so the whole game is worth 120."""

    observation_space, action_space = Box(-4, 4, (2,), np.float64), Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=6, pay=20.0, render_mode=None):
        self.length, self.pay, self.ale, self.render_mode = length, pay, self, render_mode

    def lives(self):
        return 3 - self.steps // 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.shown(), {}

    def step(self, action):
        self.steps += 1
        return self.shown(), self.paid(action), self.steps == self.length, False, {}

    def shown(self):
        return np.full(2, 0.25)

    def paid(self, action):
        return self.pay

    def render(self):
        return np.full((2, 2, 3), 30 * self.steps, np.uint8)


class Echo(Game):
    """Pays its action. Under `echoing`, which acts what it sees, its six steps are worth 1.5."""

    def paid(self, action):
        return float(action[0])


def echoing():
    return dataclasses.replace(toys.toy(), act=lambda state, obs, key=None: obs.flatten(1)[:, :1].float())


class Doubled(gym.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


class Shifted(gym.Wrapper):
    """Changes observations without saying so by its class, and rewards too."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs + 0.25, info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs + 0.25, reward - 7, *rest


class Halved(gym.Wrapper):
    def step(self, action):
        return self.env.step(action / 2)


class Shortened(gym.Wrapper):
    """Changes the task, as a curriculum does."""

    def reset(self, **kwargs):
        self.unwrapped.length = 2
        return self.env.reset(**kwargs)


class Bonus(gym.Wrapper):
    """Pays 1 more from an episode's step `start` on."""

    def __init__(self, env, start=1):
        super().__init__(env)
        self.start = start

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + (self.unwrapped.steps >= self.start), *rest


def bundle(env):
    return gym.wrappers.TimeLimit(Bonus(Doubled(env)), 2)


def trained(out, env, agent=None, **options):
    """The last row of eval.csv, in numbers."""
    toys.train(out, agent or echoing(), env, **{"steps": 12, "seeds": 1, "eval_episodes": 3, **options})
    return last_row(out)


def last_row(out):
    return {name: float(x) for name, x in toys.rows(out / "eval.csv")[-1].items() if x}


def as_an_earlier_version_stored_it(out, monkeypatch):
    """Take the options out that it lacked. The checkpoint names the description, so that is stored again."""
    from functional_rl.run import runner

    described = json.loads((out / "run.json").read_text())
    identity = runner._identity(described)
    for name in ("score_wrapped", "eval_as_is"):
        del described["options"][name]
    (out / "run.json").write_text(json.dumps(described))
    monkeypatch.setattr(runner, "_identity", lambda description: identity)
