"""TD3 with a user's modules as actor and critic."""

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl
from functional_rl.testing import assert_trees_close, assert_trees_equal, sample_batch

OBSERVATIONS, ACTIONS = Box(-1, 1, (3,)), Box(0, 4, (2,))
KEY = frl.key(0)


def body(inputs, outputs):
    frozen = nn.Linear(inputs, 6).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, outputs))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = body(5, 1)

    def forward(self, obs, action):
        return self.body(torch.cat([obs, action], 1))


class RecurrentCritic(nn.LSTM):
    def __init__(self):
        super().__init__(5, 1)

    def forward(self, obs, action):
        return super().forward(torch.cat([obs, action], 1).unsqueeze(0))[0][0]


def td3(critic=None):
    return frl.agents.td3(
        OBSERVATIONS,
        ACTIONS,
        actor=frl.from_module(lambda: body(3, 2)),
        critic=critic or frl.from_module(Critic),
        optimizer=frl.optim.adamw(weight_decay=0.5),
    )


@pytest.fixture(scope="module")
def stepped():
    agent = td3()
    before = agent.init(KEY, lr=0.1, tau=0.25)
    return agent, before, agent.train_step(before, sample_batch(agent, before, OBSERVATIONS, KEY))


@pytest.mark.parametrize(("name", "prefix", "updates"), [("actor", "", 1), ("critic", "body.", 2)])
def test_targets_copy_statistics_and_frozen_weights_escape_weight_decay(stepped, name, prefix, updates):
    _, before, after = stepped
    old, new, target = before.variables[name], after.variables[name], after.targets[name]
    assert (new.buffers[f"{prefix}1.num_batches_tracked"] == updates).all()
    assert (new.buffers[f"{prefix}1.running_mean"] != 0).all()
    assert_trees_equal(target.buffers, new.buffers)
    assert_trees_close(target.params, frl.tree.map(lambda a, b: 0.75 * a + 0.25 * b, old.params, new.params))
    assert (new.params[f"{prefix}4.weight"] != old.params[f"{prefix}4.weight"]).all()
    assert torch.equal(new.buffers[f"{prefix}0.weight"], old.buffers[f"{prefix}0.weight"])


def test_acting_is_the_plain_module_in_evaluation_mode_then_tanh_and_rescaling(stepped):
    agent, _, state = stepped
    obs = frl.random.normal(KEY, (1, 3))
    actor = frl.nets.to_module(frl.from_module(lambda: body(3, 2)), state.variables["actor"])
    assert_trees_close(agent.act(state, obs), 2 + 2 * actor(obs).detach().tanh())


@pytest.mark.parametrize("law", ["pure", "no_aliasing", "stable_structure", "follows_device"])
def test_the_agent_obeys_the_laws(law):
    frl.testing.assert_agent_laws(td3(), OBSERVATIONS, law)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.slow_unless("False")
def test_a_jitted_population_equals_its_members_run_eagerly_alone(recurrent):
    agent = td3(frl.ensemble(RecurrentCritic, 2, sequential=True) if recurrent else None)
    many = frl.population(agent, sequential=recurrent)
    states = many.init(frl.split(KEY), lr=[1e-3, 1e-2])
    alone = [frl.tree.take(states, i) for i in range(2)]
    batches = [sample_batch(agent, state, OBSERVATIONS, state.key) for state in alone]
    expected = frl.tree.stack(list(map(agent.train_step, alone, batches)))
    assert_trees_close(frl.jit(many.train_step)(states, frl.tree.stack(batches)), expected, atol=1e-4)
