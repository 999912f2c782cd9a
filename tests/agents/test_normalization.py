import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl.agents import dqn, normalize_observations, sac
from functional_rl.testing import assert_trees_close, assert_trees_equal

KEY, SPACE, ACTIONS = frl.key(0), Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
OBS = 100 + random.normal(KEY, (40, 3)) * torch.tensor([0.5, 1, 30])
PLAIN = sac(SPACE, ACTIONS, hidden=(8,))
AGENT = normalize_observations(PLAIN, SPACE)


def rows(obs, **fields):
    count = len(tree.leaves(obs)[0])
    zeros, next_obs = torch.zeros(count), tree.map(lambda x: x.flip(0), obs)
    return frl.Transition(obs, torch.zeros(count, 2), zeros, zeros.bool(), next_obs, **fields)


def moments(state):
    return state.extras["observation_moments"]


def assert_moments_of(got, obs):
    data = obs.double().numpy()
    assert got.rows == len(data)
    np.testing.assert_allclose(got.mean, data.mean(0), rtol=1e-12)
    np.testing.assert_allclose(got.variance, data.var(0), rtol=1e-9)


def standardized(obs, eps=1e-4, clip=10):
    data = OBS.double().numpy()
    return torch.tensor(np.clip((obs.numpy() - data.mean(0)) / (data.std(0) + eps), -clip, clip)).float()


@pytest.mark.parametrize("sizes", [[40], [1] * 40, [3, 30, 7]], ids=["at-once", "one-by-one", "uneven"])
def test_the_statistics_match_numpy_however_the_rows_arrive(sizes):
    state = AGENT.init(KEY)
    for part in OBS.split(sizes):
        state = AGENT.observe(state, rows(part))
    assert_moments_of(moments(state), OBS)


def test_filler_rows_are_not_counted():
    real = torch.arange(40) % 3 > 0
    spoiled = torch.where(real[:, None], OBS, torch.nan)
    state = AGENT.observe(AGENT.init(KEY), rows(spoiled, weight=torch.zeros(40)))
    assert_trees_equal(state, AGENT.init(KEY))
    assert_moments_of(moments(AGENT.observe(state, rows(spoiled, weight=real.float()))), OBS[real])


def test_every_function_sees_standardised_observations():
    state, raw = AGENT.observe(AGENT.init(KEY), rows(OBS)), rows(OBS[:8] + 1)
    seen = rows(standardized(raw.obs))

    def results(agent, data):
        batch = tree.stack([data])
        return (
            agent.act(state, data.obs),
            agent.act(state, data.obs, key=KEY),
            agent.explore(state, agent.init_carry(state, data.obs, KEY), data.obs, KEY),
            agent.value(state, data.obs, data.action),
            agent.td_error(state, batch),
            agent.train_step(state, batch),
        )

    assert_trees_close(results(AGENT, raw), results(PLAIN, seen))


@pytest.mark.parametrize("options", [{}, {"clip": 2.0}, {"clip": None, "eps": 0.5}])
def test_outliers_are_clipped_as_asked(options):
    agent, far = normalize_observations(PLAIN, SPACE, **options), OBS + torch.tensor([20, -20, 0])
    state, action = agent.observe(agent.init(KEY), rows(OBS)), torch.zeros(40, 2)
    expected = standardized(far, options.get("eps", 1e-4), options.get("clip", 10) or np.inf)
    assert_close(agent.value(state, far, action), PLAIN.value(state, expected, action))


def test_acting_and_training_change_no_statistic():
    state = AGENT.observe(AGENT.init(KEY), rows(OBS))
    before, far = tree.map(torch.clone, state), 5 * OBS
    AGENT.act(state, far)
    AGENT.explore(state, (), far, KEY)
    after = AGENT.train_step(state, tree.stack([rows(far)]))
    assert_trees_equal(state, before)
    assert_trees_equal(after.extras, before.extras)


def test_the_statistics_are_saved_with_the_state(tmp_path):
    state, path = AGENT.observe(AGENT.init(KEY), rows(OBS)), tmp_path / "state.safetensors"
    frl.checkpoint.save(path, state)
    loaded = frl.checkpoint.load(path, AGENT.init(frl.key(1)))
    assert torch.equal(AGENT.act(loaded, OBS), AGENT.act(state, OBS))
    assert not torch.allclose(AGENT.act(loaded, OBS), AGENT.act(AGENT.init(KEY), OBS))


def test_each_member_keeps_its_own_statistics():
    many = frl.population(AGENT)
    states = many.observe(many.init(frl.split(KEY, 2)), tree.stack([rows(OBS), rows(-2 * OBS)]))
    for index, obs in enumerate([OBS, -2 * OBS]):
        assert_moments_of(tree.take(moments(states), index), obs)


def test_images_and_discrete_entries_pass_unchanged():
    space = Dict(image=Box(0, 255, (4, 4), np.uint8), room=Discrete(3), speed=SPACE)
    plain = dqn(space, Discrete(2), hidden=(8,))
    agent, action = normalize_observations(plain, space), torch.zeros(40, dtype=torch.long)
    image = random.integers(KEY, (40, 4, 4), 0, 256).to(torch.uint8)
    obs = {"image": image, "room": torch.arange(40) % 3, "speed": OBS}
    state = agent.observe(agent.init(KEY), rows(obs))
    assert_close(
        agent.value(state, obs, action), plain.value(state, obs | {"speed": standardized(OBS)}, action)
    )


def test_a_constant_feature_becomes_zero():
    obs, action = torch.full((4, 3), 7.3), torch.zeros(4, 2)
    state = AGENT.observe(AGENT.init(KEY), rows(obs))
    assert_close(AGENT.value(state, obs, action), PLAIN.value(state, 0 * obs, action))


def test_a_wrong_shape_and_a_second_normaliser_are_refused():
    with pytest.raises(frl.InputError, match="obs must have shape"):
        AGENT.act(AGENT.init(KEY), OBS[:, :1])
    with pytest.raises(frl.InputError, match="only once"):
        normalize_observations(AGENT, SPACE).init(KEY)
