import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import agents, exploration, random, schedules
from functional_rl.nets.defaults import gsde_actor
from functional_rl.ops.distributions import ActionValues, Deterministic, Gaussian
from functional_rl.spaces import Observations

KEY, ROWS = frl.key(0), 4000
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
CENTRE = Deterministic(torch.tensor([0.2, -0.1]).expand(ROWS, 2))


def run(rule, distribution, steps=1, updates=0, **settings):
    """The actions and extras of consecutive steps of one episode per row."""
    values = {name: setting.default for name, setting in rule.declared.settings.items()} | settings
    values = {name: torch.tensor(float(value)) for name, value in values.items()}
    state = frl.TrainState({}, {}, {}, values, KEY, torch.tensor(updates), {}, {})
    carry, results = rule.init_carry(distribution, KEY), []
    for key in frl.split(KEY, steps):
        *result, carry = rule.choose(state, distribution, carry, key)
        results.append(result)
    return frl.tree.stack(results)


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].item()


def shares(actions, size):
    return (actions.flatten().bincount(minlength=size) / actions.numel()).tolist()


def test_gaussian_noise_is_centred_and_independent_across_entries_and_steps():
    noise = run(exploration.gaussian(), CENTRE, 2)[0] - CENTRE.action
    assert abs(noise.mean()) < 0.003 and noise.std().item() == pytest.approx(0.1, rel=0.03)
    assert abs(correlation(noise[0], noise[1])) < 0.05 and abs(correlation(*noise.unbind(2))) < 0.05


@pytest.mark.parametrize("make", [exploration.gaussian, exploration.ornstein_uhlenbeck])
@pytest.mark.parametrize(("updates", "factor"), [(0, 1), (50, 0.6), (1000, 0.2)])
def test_a_schedule_scales_the_noise_by_the_number_of_updates(make, updates, factor):
    scheduled, _ = run(make(schedules.linear(1, 0.2, 100)), CENTRE, 2, updates, exploration_noise=0.3)
    assert_close(scheduled, run(make(), CENTRE, 2, exploration_noise=0.3 * factor)[0])


def test_ornstein_uhlenbeck_noise_grows_from_zero_and_remembers():
    noise = run(exploration.ornstein_uhlenbeck(), CENTRE, 30)[0] - CENTRE.action
    expected = 0.1 * (0.85 ** (2 * torch.arange(30.0))).cumsum(0).sqrt()
    assert_close(noise.flatten(1).std(1), expected, rtol=0.04, atol=0)
    assert correlation(noise[-1], noise[-2]) == pytest.approx(0.85, abs=0.02)


def test_ornstein_uhlenbeck_noise_that_fully_reverts_is_gaussian():
    forgetful = run(exploration.ornstein_uhlenbeck(), CENTRE, 3, noise_reversion=1)
    assert_close(forgetful[0], run(exploration.gaussian(), CENTRE, 3)[0])


def test_sampled_actions_follow_the_policy():
    (actions,), _ = run(exploration.sampled(), Gaussian(CENTRE.action, torch.tensor([0.5, 0.1]).log()))
    assert_close(actions.mean(0), CENTRE.action[0], atol=0.03, rtol=0)
    assert_close(actions.std(0), torch.tensor([0.5, 0.1]), rtol=0.04, atol=0)


# gSDE


def gsde_policy(obs):
    """The distribution of a small gSDE actor, its features, and the deviation of its noise weights."""
    actor = gsde_actor(Observations(OBSERVATIONS), (8,), 2)
    variables = actor.init(KEY)
    variables.params["log_std"]["value"] = log_std = 0.5 * random.normal(KEY, (8, 2)) - 1
    body = variables.params["body"]
    return Gaussian(*actor.apply(variables, obs)), (obs @ body["0.weight"] + body["0.bias"]).relu(), log_std


def test_gsde_matches_stable_baselines3_for_the_same_weights(monkeypatch):
    distributions = pytest.importorskip("stable_baselines3.common.distributions")
    policy, features, log_std = gsde_policy(random.normal(KEY, (5, 3)))
    weights = random.normal(frl.key(1), (5, 8, 2))
    monkeypatch.setattr(random, "normal", lambda key, shape: weights)
    (actions,), _ = run(exploration.gsde(), policy)
    theirs = distributions.StateDependentNoiseDistribution(2)
    theirs.exploration_matrices = weights * log_std.exp()
    theirs.proba_distribution(policy.mean, log_std, features)
    assert_close(actions, theirs.sample())
    assert_close(policy.log_prob(actions), theirs.log_prob(actions))


def test_gsde_holds_its_noise_between_draws_and_keeps_the_policys_deviation():
    policy, _, _ = gsde_policy(torch.ones(ROWS, 3))
    actions, _ = run(exploration.gsde(3), policy, 7)
    assert (actions.diff(dim=0) != 0).flatten(1).any(1).tolist() == [False, False, True] * 2
    assert_close(actions[0].std(0), policy.log_std[0].exp(), rtol=0.04, atol=0)


def test_sac_builds_a_gsde_actor_and_trains_its_deviation():
    agent = agents.sac(OBSERVATIONS, ACTIONS, hidden=(8,), exploration=exploration.gsde())
    state, obs = agent.init(KEY), random.normal(KEY, (6, 3))
    first, _, carry = agent.explore(state, agent.init_carry(state, obs, KEY), obs, KEY)
    assert torch.equal(agent.explore(state, carry, obs, frl.key(1))[0], first)
    assert not torch.allclose(first, agent.act(state, obs))
    batch = frl.tree.stack([frl.Transition(obs, first, obs[:, 0], obs[:, 0] > 0, obs)])
    assert (agent.train_step(state, batch).variables["actor"].params["log_std"]["value"] != -2).any()


# Discrete actions

# Member i prefers action i, and on average they prefer action 3.
VALUES = ActionValues((torch.eye(3, 4) + torch.tensor([0, 0, 0, 0.5]))[:, None].expand(3, ROWS, 4))


@pytest.mark.parametrize(
    ("decay", "updates", "epsilon"),
    [
        (schedules.linear, 0, 1),
        (schedules.linear, 2500, 0.7625),
        (schedules.linear, 50_000, 0.05),
        (schedules.cosine, 2500, 0.8609),
    ],
)
def test_epsilon_greedy_strays_uniformly_as_often_as_its_schedule_says(decay, updates, epsilon):
    actions, _ = run(exploration.epsilon_greedy(decay), VALUES, 5, updates)
    assert shares(actions, 4) == pytest.approx([epsilon / 4] * 3 + [1 - 3 * epsilon / 4], abs=0.01)


def test_an_epsilon_of_zero_is_greedy():
    assert (run(exploration.epsilon_greedy(), VALUES, epsilon_start=0, epsilon_end=0)[0] == 3).all()


def test_each_episode_follows_one_uniformly_drawn_member():
    actions, _ = run(exploration.member_per_episode(), VALUES, 4)
    assert (actions == actions[0]).all()
    assert shares(actions, 4) == pytest.approx([1 / 3] * 3 + [0], abs=0.03)


@pytest.mark.parametrize("probability", [0.2, 0.5])
def test_masks_are_independent_coin_flips_for_each_member_and_step(probability):
    mask = run(exploration.member_per_episode(), VALUES, 2, mask_probability=probability)[1]["mask"]
    assert mask.dtype == torch.bool and mask.shape == (2, ROWS, 3)
    mask = mask.float()
    assert mask.mean().item() == pytest.approx(probability, abs=0.015)
    assert abs(correlation(*mask)) < 0.05 and abs(correlation(mask[..., 0], mask[..., 1])) < 0.05


@pytest.mark.parametrize(
    ("recipe", "make", "message"),
    [
        (agents.dqn, exploration.gaussian, "continuous"),
        (agents.dqn, exploration.ornstein_uhlenbeck, "continuous"),
        (agents.dqn, exploration.sampled, "epsilon_greedy"),
        (agents.dqn, exploration.gsde, "Gaussian policy"),
        (agents.td3, exploration.gsde, "Gaussian policy"),
        (agents.td3, exploration.epsilon_greedy, "discrete"),
        (agents.sac, exploration.member_per_episode, "discrete"),
    ],
)
def test_an_exploration_that_does_not_fit_the_policy_is_refused(recipe, make, message):
    agent = recipe(
        OBSERVATIONS, Discrete(2) if recipe is agents.dqn else ACTIONS, hidden=(4,), exploration=make()
    )
    with pytest.raises(frl.InputError, match=message):
        agent.act(agent.init(KEY), torch.zeros(2, 3), KEY)
