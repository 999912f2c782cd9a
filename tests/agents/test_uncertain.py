"""OAC and PBAC against plain autograd. Their packaged oracle needs Python 3.12, and is under the GPL."""

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence

import functional_rl as frl
from functional_rl import random, testing, tree

SPACE, ACTIONS, KEY = Box(-2, 2, (3,)), Box(-1, 1, (2,)), frl.key(0)


class Perceptron(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def networks(heads, critics):
    return {
        "actor": frl.from_module(lambda: Perceptron(3, 4 * heads)),
        "critic": frl.ensemble(lambda: Perceptron(5, 1), critics),
    }


def test_oac_shifts_each_row_along_its_upper_bound_by_the_kl_that_is_asked(monkeypatch):
    parts = networks(1, 2)
    agent, obs = frl.agents.oac(SPACE, ACTIONS, **parts), random.normal(KEY, (5, 3))
    state = agent.init(KEY, shift=0.3)
    actor = frl.nets.to_module(parts["actor"], state.variables["actor"])
    first, second = frl.nets.to_modules(parts["critic"], state.variables["critic"])
    monkeypatch.setattr(random, "normal", lambda key, shape: torch.zeros(shape))
    for row, action in zip(obs, agent.act(state, obs, KEY), strict=True):
        mean, log_std = actor(row).chunk(2)
        one, other, variance = first(row, mean.tanh()), second(row, mean.tanh()), (2 * log_std).exp()
        [slope] = torch.autograd.grad((one + other) / 2 + 4.66 * (one - other).abs() / 2, mean)
        shifted = mean + 0.6**0.5 * variance * slope / ((variance * slope**2).sum().sqrt() + 1e-5)
        testing.assert_trees_close(action, shifted.tanh().detach())
        distance = kl_divergence(Normal(action.atanh(), log_std.exp()), Normal(mean, log_std.exp())).sum()
        assert distance.item() == pytest.approx(0.3, rel=1e-2)


@pytest.mark.parametrize("chance", [1.0, 0.7])
def test_pbac_matches_a_loop_over_its_members(monkeypatch, chance):
    parts = networks(4, 4)
    agent = frl.agents.pbac(SPACE, ACTIONS, optimizer=frl.optim.sgd(), **parts)
    state = agent.init(KEY, lr=0.01, gamma=0.9, alpha=0.3, mask_probability=chance, prior_variance=2.0)
    state = state._replace(targets=agent.init(frl.key(1)).targets)
    batch = testing.sample_batch(agent, state, SPACE, KEY, size=6)
    rows, noise, coins = tree.take(batch, 0), random.normal(KEY, (4, 6, 2)), random.uniform(KEY, (4, 6))
    coins[:2] = 0
    actor = frl.nets.to_module(parts["actor"], state.variables["actor"])
    critics, targets = (frl.nets.to_modules(parts["critic"], x["critic"]) for x in state[:2])
    monkeypatch.setattr(random, "normal", lambda key, shape: noise)
    monkeypatch.setattr(random, "uniform", lambda key, shape: coins)
    after = agent.train_step(state, batch)

    def soft_value(members, k, obs):
        mean, log_std = actor(obs)[:, 4 * k : 4 * k + 4].chunk(2, 1)
        squash = TanhTransform(cache_size=1)
        action = squash(mean + log_std.exp() * noise[k])
        log_prob = TransformedDistribution(Normal(mean, log_std.exp()), squash).log_prob(action).sum(1)
        return members[k](obs, action)[:, 0] - 0.3 * log_prob

    def descend(modules, loss):
        optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.01)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    y = torch.stack(
        [rows.reward + 0.9 * ~rows.terminated * soft_value(targets, k, rows.next_obs) for k in range(4)]
    ).detach()
    q, total = torch.stack([critic(rows.obs, rows.action)[:, 0] for critic in critics]), 0
    for own, wanted, kept in zip(q.T, y.T, chance > coins.T, strict=True):
        errors = (own - wanted) ** 2 + (own - wanted.mean()) ** 2 / 4
        total = total + (errors[kept].sum() / 4 - (0.81 + 0.5) * own[kept].var().log()) / 6
    descend(critics, total)
    descend([actor], -torch.stack([soft_value(critics, k, rows.obs) for k in range(4)]).mean())
    expected = {
        "critic": frl.ensemble(critics).init(KEY),
        "actor": tree.take(frl.ensemble([actor]).init(KEY), 0),
    }
    testing.assert_trees_close({name: after.variables[name] for name in expected}, expected)


def test_pbac_follows_one_head_for_a_while_and_evaluates_their_mean():
    means = torch.tensor([-0.5, 0.0, 0.8]).atanh()
    outputs = torch.stack([means, torch.full((3,), -20.0)], 1).flatten()
    actor = frl.Network(
        lambda key: frl.Variables({"x": outputs}, {}),
        lambda v, x, *_: (v.params["x"].expand(len(x[0]), 6), {}),
    )
    agent, obs = (
        frl.agents.pbac(SPACE, Box(-1, 1, (1,)), actor=actor, num_critics=3, head_steps=2),
        torch.zeros(60, 3),
    )
    state, actions = agent.init(KEY), []
    carry = agent.init_carry(state, obs, KEY)
    for step in range(4):
        action, _, carry = agent.explore(state, carry, obs, frl.key(step))
        actions.append(action.round(decimals=3))
    assert [torch.equal(actions[i], actions[i + 1]) for i in range(3)] == [True, False, True]
    assert actions[0].unique().tolist() == pytest.approx([-0.5, 0, 0.8])
    assert agent.act(state, obs)[0].item() == pytest.approx(0.1)
