import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl.envs import Environments, evaluate
from functional_rl.envs.host import evaluation


def act(state, obs):
    return state[:, None, None].expand(*obs.shape[:2], 1)


@pytest.fixture
def paid(counter):
    """Pays its action, for 2 steps under an even seed and 5 under an odd one."""

    class Paid(counter):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.length = 2 + 3 * (seed % 2)
            return super().reset(seed=seed)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(action[0]), *rest

    return Paid


def test_each_environment_plays_a_fixed_share_of_the_episodes(open_envs, paid):
    envs = open_envs(paid, seeds=[0, 1], evaluation=True)
    for _ in range(2):
        returns = evaluate(act, torch.tensor([1.0, 2.0]), envs, 5)
        assert returns.tolist() == [[2, 5, 2, 5, 2], [4, 10, 4, 10, 4]]
    assert evaluate(act, torch.tensor([1.0, 2.0]), envs, 1).tolist() == [[2], [4]]


def test_the_same_episodes_are_played_every_time():
    with Environments("Pendulum-v1", [0, 1], evaluation=True) as envs:
        first, again = (evaluate(frl.jit(act), torch.zeros(2), envs, 2) for _ in range(2))
    assert np.array_equal(first, again)
    assert len(np.unique(first)) == 4


def test_a_diverged_member_gets_nan_and_the_others_go_on(open_envs, paid):
    returns = evaluate(act, torch.tensor([torch.nan, 1.0]), open_envs(paid, seeds=[0, 1]), 3)
    np.testing.assert_array_equal(returns, [[np.nan] * 3, [2, 5, 2]])


def test_an_endless_episode_is_reported(counter, monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 20)
    with Environments(lambda: counter(np.inf), [0]) as envs, pytest.raises(frl.InputError, match="TimeLimit"):
        evaluate(act, torch.zeros(1), envs, 1)


def test_a_diverged_member_with_discrete_actions_gets_nan():
    with Environments("CartPole-v1", [0, 1], evaluation=True) as envs:
        many = frl.population(frl.agents.dqn(envs.observation_space, envs.action_space, hidden=(4,)))
        state = many.init(frl.split(frl.key(0), 2))
        frl.tree.leaves(state.variables)[0][1] = torch.nan
        assert np.isnan(evaluate(many.act, state, envs, 1)).tolist() == [[False], [True]]
