import warnings

import pytest
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl

SPACES = Box(-1, 1, (3,)), Box(-2, 2, (1,))


class Scaled(nn.Linear):
    def forward(self, obs):
        return 2 * super().forward(obs).tanh()


def train_once(factory):
    agent = frl.agents.ddpg(*SPACES, hidden=(4,), actor=frl.from_module(factory))
    state = agent.init(frl.key(0))
    batch = frl.testing.sample_batch(agent, state, SPACES[0], frl.key(1))
    frl.jit(frl.population(agent).train_step)(*frl.tree.stack([(state, batch)] * 2))


@pytest.mark.parametrize("factory", [lambda: nn.Sequential(nn.Linear(3, 1), nn.Tanh()), lambda: Scaled(3, 1)])
def test_an_actor_that_squashes_its_own_output_is_refused(factory):
    with pytest.raises(frl.InputError, match="ended in a tanh"):
        train_once(factory)


def test_a_hidden_tanh_is_not():
    with warnings.catch_warnings(record=True) as caught:
        train_once(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    assert not [x for x in caught if "tanh" in str(x.message)]
