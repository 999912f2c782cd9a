"""What export must refuse, since the policy would be wrong without a sign."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import functional_rl as frl

SPACE, ACTIONS = Box(-3, 3, (3,)), Box(-1, 1, (1,))


def acting(act):
    return frl.Agent(None, None, act, None, 1)


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_an_infinite_weight_is_refused_though_the_actions_look_valid(value, tmp_path):
    agent = frl.agents.dqn(SPACE, Discrete(2), hidden=(4,))
    state = agent.init(frl.key(0))
    [variables] = state.variables.values()
    frl.tree.leaves(variables.params)[0].view(-1)[0] = value
    assert agent.act(state, torch.ones(1, 3)).item() in (0, 1)
    with pytest.raises(frl.InputError, match=r"diverged: variables/.* holds an infinite number"):
        frl.export(agent, state, SPACE, tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 2), nn.BatchNorm1d(2)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        return (self.norm(self.layer(x)) + self.mask).logsumexp(-1, keepdim=True)


def test_a_mask_may_be_infinite_but_a_statistic_may_not():
    agent = frl.agents.td3(SPACE, ACTIONS, actor=frl.from_module(Masked), hidden=(4,))
    state, obs = agent.init(frl.key(0)), torch.ones(1, 3)
    torch.testing.assert_close(frl.export(agent, state, SPACE)(obs), agent.act(state, obs))
    state.variables["actor"].buffers["norm.running_var"][0] = math.inf
    with pytest.raises(frl.InputError, match="running_var holds an infinite number"):
        frl.export(agent, state, SPACE)


@pytest.mark.parametrize(
    "act",
    [
        lambda _, x: x if x.shape[0] > 1 else -x,
        lambda _, x, noise=np.random.default_rng(0): x + noise.normal(),  # noqa: B008
    ],
    ids=["a single row", "numpy's noise"],
)
def test_a_policy_that_tracing_changes_is_refused(act):
    with pytest.raises(frl.InputError, match="acts otherwise than the agent"):
        frl.export(acting(act), {}, SPACE)


def test_torchs_noise_is_kept_and_no_generator_moves():
    SPACE.seed(0)
    before = torch.get_rng_state(), SPACE.np_random.bit_generator.state
    frl.export(acting(lambda _, x: 2 * x), {}, SPACE)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == SPACE.np_random.bit_generator.state
    policy = frl.export(acting(lambda _, x: x + torch.randn_like(x)), {}, SPACE)
    assert not torch.equal(policy(torch.ones(1, 3)), policy(torch.ones(1, 3)))


def test_a_first_memory_other_than_zeros_is_refused():
    def remembering(first, added):
        agent = acting(lambda _, x, memory: (x + memory + added, memory + x))
        return dataclasses.replace(agent, init_memory=lambda _, x: torch.full_like(x, first))

    with pytest.raises(frl.InputError, match="return zeros there, and add the first memory in act"):
        frl.export(remembering(1, 0), {}, SPACE)
    action, _ = frl.export(remembering(0, 1), {}, SPACE)(torch.ones(1, 3), torch.zeros(1, 3))
    assert action.tolist() == [[2, 2, 2]]
