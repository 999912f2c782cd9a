"""A cheap environment and agent in which every number that a run handles affects the result."""

import contextlib
import csv
import signal
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from functional_rl.core.settings import resolve
from functional_rl.run.display import Display

WALK = "tests.run.toys:Walk-v0"
RESULTS = ("eval.csv", "metrics.csv", "lineage.csv", "state.safetensors")
PERIODS = {"eval_every": 12, "log_every": 6, "checkpoint_every": 5, "eval_episodes": 1}
LOOPS = {
    "replay": {"warmup": 4, "batch_size": 3},
    "rollouts": {"rollout_steps": 4},
    "dataset": {"batch_size": 3},
}


class Walk(gym.Env):
    """A noisy walk of 3 to 5 steps. It only adds and multiplies, which every CPU rounds alike."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.random(), 3 + int(3 * self.np_random.random())
        return np.array([self.place, self.left]), {}

    def step(self, action):
        self.place += float(action[0]) + self.np_random.random() / 8
        self.left -= 1
        over = self.left == 0
        obs = np.array([self.place, self.left])
        return obs, -abs(self.place), over and self.place > 0, over and self.place <= 0, {}


gym.register("Walk-v0", Walk, disable_env_checker=True)


def toy(learns_from="replay", updates_per_call=1):
    """Its weight takes in every field of every batch, and turns NaN if lr is above 100."""
    settings = {"lr": frl.Setting(0.1), "gamma": frl.Setting(0.9, high=1.0)}

    def init(key, **given):
        return frl.TrainState(
            variables={"toy": frl.Variables({"weight": (key[1] % 97) / 97}, {})},
            targets={},
            optimizers={},
            settings=resolve(settings, given),
            key=key.clone(),
            step=torch.tensor(0),
            metrics={"signal": torch.tensor(0.0)},
            extras={},
        )

    def weight(state):
        return state.variables["toy"].params["weight"]

    def train_step(state, batch):
        rows = torch.cat([leaf.flatten().float() for leaf in frl.tree.leaves(batch)])
        signal, lr = (rows * torch.arange(1, len(rows) + 1)).mean() / len(rows), state.settings["lr"]
        new = torch.where(lr > 100, torch.nan, weight(state) + lr * signal / (1 + signal.abs()))
        return state._replace(
            variables={"toy": frl.Variables({"weight": new}, {})},
            step=state.step + updates_per_call,
            metrics={"signal": signal},
        )

    def act(state, obs, key=None):
        return (-weight(state) * obs.flatten(1)[:, :1]).clamp(-1, 1)

    def explore(state, carry, obs, key):
        carry = carry / 2 + (key[0] % 64 - 32) / 64
        return (act(state, obs) + carry).clamp(-1, 1), {"noise": carry}, carry

    return frl.Agent(
        init,
        train_step,
        act,
        explore,
        updates_per_call,
        settings,
        init_carry=lambda state, obs, key: torch.zeros(len(obs), 1),
        td_error=lambda state, batch: batch.reward * weight(state),
        learns_from=learns_from,
        run_defaults=LOOPS[learns_from],
    )


def train(out, agent=None, env=WALK, **options):
    """A short, quiet and eager run of two seeds."""
    options = {"steps": 24, "seeds": 2, "jit": False, "quiet": True, **PERIODS, **options}
    return frl.train(agent or toy(), env, out=out, **options)


def columns(rows=40, observations=2, seed=0):
    """A data set in the D4RL layout, with episodes of 5 steps."""
    draw = np.random.default_rng(seed)
    path = draw.normal(size=(rows + 1, observations))
    return {
        "observations": path[:-1],
        "next_observations": path[1:],
        "actions": draw.uniform(-1, 1, (rows, 1)),
        "rewards": draw.normal(size=rows),
        "terminals": np.arange(rows) % 5 == 4,
    }


class Crash(Exception):
    """Ends a run without a last checkpoint."""


@contextlib.contextmanager
def at_step(step, action):
    """Call `action` once, when the run inside has got that far."""
    waiting = [action]
    with mock.patch.object(Display, "progress", lambda _, now: now >= step and waiting and waiting.pop()()):
        yield
    assert not waiting


@contextlib.contextmanager
def stopped(step, how=signal.SIGTERM):
    """Stop the run inside at `step`, by a signal or by `Crash`."""

    def stop():
        if how is Crash:
            raise Crash
        signal.raise_signal(how)

    raised = {signal.SIGTERM: SystemExit, signal.SIGINT: KeyboardInterrupt, Crash: Crash}[how]
    with at_step(step, stop), pytest.raises(raised) as caught:
        yield caught


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def results(out):
    found = {name: (out / name).read_bytes() for name in RESULTS if (out / name).exists()}
    assert {"metrics.csv", "state.safetensors"} <= found.keys()
    return found


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
