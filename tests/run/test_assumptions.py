"""A run stops where an agent's defaults cannot learn from it."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl

BRIEF = {"warmup": 99, "batch_size": 2, "eval_episodes": 1, "jit": False, "quiet": True}
SPACE = Box(0, 1, (1,))
C51 = frl.Recipe("c51", {"hidden": [2], "num_atoms": 3})


class Jackpot(gym.Env):
    """It pays once, at its 13th step."""

    observation_space = SPACE

    def __init__(self, actions=None):
        self.action_space, self.steps = actions or Discrete(2), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), -500.0 * (self.steps == 13), True, False, {}


def reset(key, settings):
    return torch.zeros(()), torch.ones(1)


def step(count, action, key, settings):
    return count + 1, torch.ones(1), -500.0 * (count == 12), count > 99


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Jackpot, {"overlap": 2}),
        (Jackpot, {"replay_size": 4}),
        (frl.pure.Env(reset, step, SPACE, Discrete(2), 20), {"replay_size": 4}),
    ],
)
def test_one_late_reward_beyond_the_default_atoms_stops_the_run(tmp_path, env, options):
    options = {**BRIEF, "warmup": 20, "utd": 0.5, "steps": 24, "seeds": 2, "checkpoint_every": 10, **options}
    with pytest.raises(frl.InputError, match=r"a reward of -500 lies beyond.*--lowest-return"):
        frl.train(C51, env, out=tmp_path / "stopped", **options)
    if env is Jackpot and options.get("replay_size"):
        # The folder resumes from before the reward, and stops when the environment pays it again.
        with pytest.raises(frl.InputError, match="a reward of -500"):
            frl.resume(tmp_path / "stopped", env=env, quiet=True)
        chosen = frl.Recipe("c51", {**C51.arguments, "lowest_return": -100.0})
        frl.train(chosen, env, out=tmp_path / "chosen", **options)


def test_a_folder_with_the_ends_written_out_resumes_under_a_recipe_without_them(tmp_path):
    written_out = frl.Recipe("c51", {**C51.arguments, "lowest_return": -100.0, "highest_return": 100.0})
    options = {**BRIEF, "warmup": 2, "utd": 0.5, "steps": 4, "out": tmp_path}
    frl.sweep(written_out, Jackpot, **options)
    frl.sweep(C51, Jackpot, **options)
    frl.resume(tmp_path / "population-0", C51, Jackpot, quiet=True)


def test_flash_sac_needs_its_normalised_rewards(tmp_path):
    recipe, options = frl.Recipe("flash-sac", {"hidden": [2]}), {**BRIEF, "warmup": 14, "steps": 16}
    with pytest.raises(frl.InputError, match=r"end at -5.*normalize_rewards"):
        frl.train(recipe, lambda: Jackpot(SPACE), normalize_rewards=False, out=tmp_path / "raw", **options)
    frl.train(recipe, lambda: Jackpot(SPACE), out=tmp_path / "scaled", **options)


def test_the_schedule_of_iqls_actor_spans_a_long_run(tmp_path):
    rows, flags = np.linspace(0, 1, 4, dtype=np.float32)[:, None], np.arange(4) == 3
    columns = {"observations": rows, "actions": rows, "rewards": rows[:, 0]}
    data = frl.data.load_dataset({**columns, "terminals": flags, "timeouts": flags}, SPACE, SPACE)
    options = {"dataset": data, "batch_size": 2, "jit": False, "quiet": True, "eval_every": 1}
    options["on_evaluation"] = lambda *_: True
    frl.train(frl.Recipe("iql", {"hidden": [2]}), steps=3_000_000, out=tmp_path / "long", **options)
    stored = json.loads((tmp_path / "long" / "run.json").read_text())
    assert stored["recipe"]["arguments"]["decay_updates"] == 3_000_000
    with pytest.raises(frl.InputError, match=r"nothing beyond them.*init_from"):
        frl.resume(tmp_path / "long", dataset=data, steps=4_000_000)
    with pytest.raises(frl.InputError, match="Pass decay_updates=3000000"):
        frl.train(frl.agents.iql(SPACE, SPACE, hidden=(2,)), steps=3_000_000, out=tmp_path / "no", **options)
    agent = frl.agents.iql(SPACE, SPACE, hidden=(2,), decay_updates=3_000_000)
    frl.train(agent, steps=3_000_000, init_from=tmp_path / "long", out=tmp_path / "next", **options)
