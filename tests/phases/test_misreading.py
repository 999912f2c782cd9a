"""A network that already ends in what the agent applies is refused, and an honest one is not."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import agents, nets, phases

SPACE, TORQUE, CHOICES = Box(-1, 1, (3,)), Box(-2, 2, (2,)), Discrete(3)


class Ending(nn.Module):
    def __init__(self, inputs, outputs, end):
        super().__init__()
        self.hidden, self.last, self.end = nn.Linear(inputs, 8), nn.Linear(8, outputs), end

    def forward(self, *inputs):
        return self.end(self.last(self.hidden(torch.cat(frl.tree.leaves(inputs), 1)).tanh()))


def ending(outputs, end, inputs=3):
    return frl.from_module(lambda: Ending(inputs, outputs, end))


def softmax(x):
    return x.softmax(-1)


def built(name, actions, **parts):
    own = {"memory_size": 3} if name.startswith("recurrent") else {}
    return agents.RECIPES[name](SPACE, actions, hidden=(4,), **own, **parts)


SQUASHED = {
    **dict.fromkeys(["td3", "ddpg", "td3-bc", "bc", "iql"], 2),
    **dict.fromkeys(["sac", "redq", "droq", "tqc", "crossq", "simba", "flash-sac", "oac", "rlpd"], 4),
    "cql": 4,
    "sac-n": 4,
    "edac": 4,
    "pbac": 40,
}


@pytest.mark.parametrize(("name", "outputs"), SQUASHED.items())
def test_every_agent_that_applies_a_tanh_refuses_a_second(name, outputs):
    with pytest.raises(frl.InputError, match=r"within \[-1, 1\].*tanh"):
        built(name, TORQUE, actor=ending(outputs, nn.Tanh()))
    built(name, TORQUE, actor=ending(outputs, nn.Identity()))


@pytest.mark.parametrize(
    "end",
    [
        lambda x: 2 * torch.tanh(x),
        lambda x: (x.tanh() * torch.tensor([2.0, 0.4]) + 0.0).view(-1, 2).clone(),
        lambda x: 2 * x.sigmoid() - 1,
        torch.sigmoid,
        lambda x: x.clamp(-1, 1),
        nn.Hardtanh(),
        functional.softsign,
        torch.relu,
        softmax,
        lambda x: torch.cat([x[:, :1], x[:, 1:].tanh()], 1),
    ],
)
def test_however_the_limit_is_written(end):
    with pytest.raises(frl.InputError, match=r"frl.nets.bounded"):
        built("td3", TORQUE, actor=ending(2, end))


def test_a_wide_limit_is_refused_where_it_is_the_actions_own():
    actor = ending(2, lambda x: 10 * x.tanh())
    with pytest.raises(frl.InputError, match=r"within \[-10, 10\]"):
        built("td3", Box(-10, 10, (2,)), actor=actor)
    built("td3", TORQUE, actor=actor)


def test_only_the_mean_of_a_gaussian_counts():
    with pytest.raises(frl.InputError, match="tanh"):
        built("sac", TORQUE, actor=ending(4, lambda x: (x[:, :2].tanh(), x[:, 2:])))
    built("sac", TORQUE, actor=ending(4, lambda x: (x[:, :2], x[:, 2:].tanh())))
    built("sac", TORQUE, actor=ending(4, lambda x: torch.cat([x[:, :2].clamp(-9, 9), x[:, 2:].tanh()], 1)))


def zeroed():
    module = Ending(3, 2, nn.Identity())
    for x in module.last.parameters():
        nn.init.zeros_(x)
    return module


def with_frozen_last_layer():
    module = Ending(3, 2, nn.Identity())
    module.last.requires_grad_(False)
    return module


@pytest.mark.parametrize(
    "factory",
    [
        zeroed,
        with_frozen_last_layer,
        lambda: Ending(3, 2, lambda x: 1e-4 * x),
        lambda: nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2, bias=False)),
        lambda: nn.Sequential(nn.Linear(3, 8), nn.Softmax(1), nn.Linear(8, 2), nn.Dropout()),
        lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(30)), nn.LayerNorm(3), nn.Linear(3, 2)),
    ],
)
def test_honest_networks_pass(factory):
    built("td3", TORQUE, actor=frl.from_module(factory))
    built("ppo", TORQUE, actor=frl.from_module(factory))
    built("ppo", Discrete(2), actor=frl.from_module(factory))
    built("dqn", Discrete(2), critic=frl.from_module(factory))


@pytest.mark.parametrize("name", ["ppo", "a2c", "reinforce", "recurrent-ppo", "discrete-sac", "bc"])
def test_logits_may_be_logarithms_of_chances_but_not_chances(name):
    for end in (softmax, torch.sigmoid):
        with pytest.raises(frl.InputError, match="reads them as logits"):
            built(name, CHOICES, actor=ending(3, end))
    built(name, CHOICES, actor=ending(3, nn.LogSoftmax(1)))


@pytest.mark.parametrize(
    ("name", "actions", "parts"),
    [
        *[
            (name, CHOICES, {"critic": ending(3, softmax)})
            for name in ("dqn", "bootstrapped-dqn", "pqn", "recurrent-dqn", "discrete-sac")
        ],
        ("dqn", CHOICES, {"critic": ending(3, nn.LogSoftmax(1))}),
        ("c51", CHOICES, {"critic": ending(15, lambda x: softmax(x.view(-1, 3, 5))), "num_atoms": 5}),
        ("qr-dqn", CHOICES, {"critic": ending(15, softmax), "num_quantiles": 5}),
        ("flash-sac", TORQUE, {"critic": ending(101, softmax, 5)}),
        ("td3", TORQUE, {"critic": ending(1, softmax, 5)}),
        ("td3", TORQUE, {"critic": ending(5, softmax, 5), "value_head": phases.categorical_values(5, 0, 1)}),
        ("iql", TORQUE, {"value": ending(1, softmax)}),
        ("ppo", MultiDiscrete([2, 2]), {"actor": ending(4, lambda x: softmax(x.view(-1, 2, 2)).flatten(1))}),
        ("ppo", MultiBinary(2), {"actor": ending(4, torch.sigmoid)}),
        ("ppo", CHOICES, {"network": ending(4, lambda x: (softmax(x[:, :3]), x[:, 3]))}),
        ("ppo", CHOICES, {"value": ending(1, softmax)}),
    ],
)
def test_a_softmax_is_refused_wherever_it_is(name, actions, parts):
    with pytest.raises(frl.InputError, match="softmax"):
        built(name, actions, **parts)


def test_values_may_have_a_limit():
    built("dqn", CHOICES, critic=ending(3, torch.sigmoid))
    built("td3", TORQUE, critic=ending(1, torch.tanh, 5))
    built("ppo", CHOICES, value=ending(1, torch.tanh))


def test_a_dict_of_observations_is_tried_too():
    space = Dict(seen=Discrete(3, start=5), hidden=Box(0, 1, (2,)))
    with pytest.raises(frl.InputError, match="tanh"):
        agents.td3(space, TORQUE, actor=ending(2, torch.tanh), critic_only=["hidden"])


def test_ppo_applies_no_tanh_so_its_mean_may_end_in_a_plain_one():
    agent = built("ppo", TORQUE, actor=ending(2, lambda x: (x + 100).tanh()))
    assert agent.act(agent.init(frl.key(0)), torch.zeros(1, 3)).tolist() == [[2, 2]]
    for limit in (0.4, 2):
        with pytest.raises(frl.InputError, match="or end in a plain tanh"):
            built("ppo", Box(-limit, limit, (2,)), actor=ending(2, lambda x, k=limit: k * x.tanh()))


def test_a_limit_that_is_meant_goes_on_with_the_same_variables():
    actor = ending(2, lambda x: (x + 100).tanh())
    agent = built("td3", TORQUE, actor=nets.bounded(actor))
    state = agent.init(frl.key(0))
    # 2 tanh(1)
    assert_close(agent.act(state, torch.zeros(1, 3)), torch.full((1, 2), 1.5231883))
    assert state.variables["actor"].params.keys() == actor.init(frl.key(0)).params.keys()
    built("bootstrapped-dqn", CHOICES, critic=nets.bounded(ending(3, softmax)))
    built("dqn", CHOICES, critic=nets.bounded(frl.ensemble(ending(3, softmax), 2)))
    built("recurrent-ppo", CHOICES, actor=nets.bounded(ending(3, softmax)))


def test_the_check_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    built("td3", TORQUE, actor=ending(2, nn.Identity()))
    assert torch.equal(before, torch.get_rng_state())
