"""DPO's penalty has the values of its paper's formula (Lu et al., 2022), worked out on paper."""

import math
import statistics

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from benchmarks.learning import final_returns
from functional_rl import testing
from functional_rl.agents.drifting import _drifting_objective

SPACE = Box(-1, 1, (3,))
AGENT = frl.agents.dpo(SPACE, Discrete(2), hidden=(4,), epochs=1, batch_size=None)


def drift_and_slope(ratio, advantage, **settings):
    """The objective is the drift less ratio times advantage. The slope is in the ratio."""
    ratio, advantage = torch.tensor([ratio], requires_grad=True), torch.tensor([advantage])
    state, old = AGENT.init(frl.key(0), **settings), torch.tensor([-0.75])
    drift = _drifting_objective(old + ratio.log(), old, advantage, state) + ratio * advantage
    return drift.item(), torch.autograd.grad(drift, ratio)[0].item()


@pytest.mark.parametrize(
    ("ratio", "advantage", "drift", "slope"),
    [
        (1.5, 1.0, 0.010163, math.tanh(0.25) ** 2),
        (0.5, -1.0, 0.201457, -2 * math.tanh(math.log(2) / 0.6) ** 2),
        (1.5, 4.0, 0.476812, 4 * math.tanh(1) ** 2),
        (1.0, 1.0, 0, 0),
        (1.0, -1.0, 0, 0),
        # A move against the advantage is not penalised.
        (0.5, 1.0, 0, 0),
        (1.5, -1.0, 0, 0),
    ],
)
def test_the_drift_is_the_papers(ratio, advantage, drift, slope):
    assert drift_and_slope(ratio, advantage) == pytest.approx((drift, slope), abs=2e-6)


def test_each_setting_serves_one_sign_of_the_advantage():
    settings = {"drift_alpha": 0.5, "drift_beta": 1.0}
    assert drift_and_slope(1.5, 1.0, **settings)[0] == pytest.approx(0.119203, abs=2e-6)
    assert drift_and_slope(0.5, -1.0, **settings)[0] == pytest.approx(math.log(2) - 0.6, abs=2e-6)
    with pytest.raises(frl.InputError, match="drift_beta must be"):
        AGENT.init(frl.key(0), drift_beta=0.0)


def test_it_is_ppo_until_the_policy_moves_and_has_no_clip():
    ppo = frl.agents.ppo(SPACE, Discrete(2), hidden=(4,), epochs=1, batch_size=None)
    assert AGENT.settings.keys() ^ ppo.settings.keys() == {"clip_range", "drift_alpha", "drift_beta"}
    ours, theirs = AGENT.init(frl.key(0)), ppo.init(frl.key(0))
    batch = testing.sample_batch(ppo, theirs, SPACE, frl.key(1))
    ours, theirs = AGENT.train_step(ours, batch), ppo.train_step(theirs, batch)
    testing.assert_trees_close(ours._replace(settings={}), theirs._replace(settings={}))


@pytest.mark.slow
def test_it_learns_cartpole(tmp_path):
    assert statistics.mean(final_returns("dpo --env frl/CartPole-v1 --steps 100000", tmp_path)) >= 450
