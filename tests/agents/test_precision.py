import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl

pytestmark = pytest.mark.filterwarnings("ignore:this processor has no bfloat16")
SPACES = Box(-1, 1, (3,)), Box(-1, 1, (2,))


def module_actor():
    return frl.from_module(lambda: nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 64), nn.Linear(64, 2)))


def steps(transform=lambda step: step, **arguments):
    agent = frl.agents.ddpg(*SPACES, optimizer=frl.optim.sgd(), **arguments)
    state = agent.init(frl.key(0), lr=1.0)
    obs, action = frl.random.normal(frl.key(1), (1, 16, 3)), frl.random.uniform(frl.key(2), (1, 16, 2))
    batch = frl.Transition(obs, action, obs[..., 0], obs[..., 1] > 1, -obs)
    return agent.train_step(state, batch), transform(frl.agents.with_bfloat16(agent).train_step)(state, batch)


@pytest.mark.parametrize(
    "arguments",
    [
        {"hidden": (64, 64)},
        {"hidden": (8,), "actor": module_actor()},
        pytest.param({"hidden": (65, 64), "transform": frl.jit}, marks=pytest.mark.slow),
    ],
)
def test_wide_products_round_to_bfloat16_and_the_state_stays_float32(arguments):
    exact, rounded = steps(**arguments)
    frl.testing.assert_same_structure(exact, rounded)
    gaps = frl.tree.leaves(frl.tree.map(lambda a, b: (a - b).abs().max(), exact.variables, rounded.variables))
    assert 1e-6 < torch.stack(gaps).max() < 0.05


def test_a_processor_without_bfloat16_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    with pytest.warns(UserWarning, match="no bfloat16 products"):
        steps(hidden=(64, 64))


def test_narrow_products_are_left_exact():
    frl.testing.assert_trees_equal(*steps(hidden=(32, 32)))
