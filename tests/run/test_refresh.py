"""A Python value that the agent closes over counts from the very next action and update."""

import dataclasses

import gymnasium as gym
import pytest
import torch

import functional_rl as frl
from tests.run.toys import Walk, toy, train

PUSH = 0.25


def pushing():
    """It acts with `PUSH`, and its metric sums that over its updates."""
    agent = toy()

    def train_step(state, batch):
        return state._replace(step=state.step + 1, metrics={"signal": state.metrics["signal"] + PUSH})

    def explore(state, carry, obs, key):
        return torch.full_like(carry, PUSH), (), carry

    return dataclasses.replace(agent, train_step=train_step, explore=explore)


def push_harder(*_):
    global PUSH
    PUSH = 0.5


class Telling(Walk):
    """In training, its eighth step changes the value."""

    def reset(self, *, seed=None, options=None):
        self.wait = self.wait if seed is None else 8 if seed == 0 else -1
        return super().reset(seed=seed)

    def step(self, action):
        self.wait -= 1
        if not self.wait:
            push_harder()
        return super().step(action)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("by", ["callback", "environment"])
def test_a_change_counts_at_once(tmp_path, monkeypatch, by, jit):
    monkeypatch.setitem(globals(), "PUSH", 0.25)
    options = {"steps": 12, "seeds": 1, "warmup": 0, "eval_every": 8, "log_every": 12, "save_replay": True}
    if by == "callback":
        options["on_evaluation"] = push_harder
    else:
        options["env"] = lambda: gym.wrappers.TimeLimit(Telling(), 9)
    state = train(tmp_path, pushing(), jit=jit, **options).state
    actions = frl.data.load_dataset(tmp_path / "replay-0-step-12.npz").transitions.action
    assert actions[:, 0].tolist() == [0.25] * 8 + [0.5] * 4
    # The environment changes it before the eighth update, and the callback after it.
    assert state.metrics["signal"].item() == (8 * 0.25 + 4 * 0.5 if by == "callback" else 7 * 0.25 + 5 * 0.5)
