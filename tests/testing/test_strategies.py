import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st

import functional_rl as frl
from functional_rl import testing
from functional_rl.testing import strategies

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
SPACE = Box(-1, 1, (3,))
AGENT = frl.agents.td3(SPACE, Box(0, 1, (2,)), hidden=(4,))
STATE = AGENT.init(frl.key(0))


@pytest.mark.parametrize(
    "wanted", [lambda s: s == (1, 1, 1), lambda s: len(set(s)) == 1 and s[0] > 2, lambda s: len(set(s)) == 3]
)
def test_sizes_soon_reach_the_awkward_cases(wanted):
    assert wanted(find(strategies.sizes(3), wanted, settings=settings(SEEDED, max_examples=50)))


def test_the_smallest_member_count_is_one():
    assert find(strategies.member_counts(), lambda _: True, settings=SEEDED) == 1


def test_batches_include_one_row_and_as_many_rows_as_updates():
    shapes = set()

    @settings(SEEDED, max_examples=30)
    @given(strategies.batches(AGENT, STATE, SPACE))
    def record(batch):
        shapes.add(tuple(batch.reward.shape))

    record()
    assert {(2, 1), (2, 2)} < shapes


@settings(SEEDED, max_examples=20)
@given(strategies.tensors((2, 3), -0.5, 2.0))
def test_tensors_keep_to_their_shape_and_bounds(x):
    assert x.shape == (2, 3) and x.dtype == torch.float32
    assert -0.5 <= x.min() <= x.max() <= 2


@settings(SEEDED, max_examples=40)
@given(strategies.observation_spaces() | strategies.action_spaces(), strategies.keys())
def test_samples_lie_in_their_space(space, key):
    values = testing.sample_space(space, key, (2, 3))
    testing.assert_shape(values, (2, 3, ...))
    assert frl.tree.map(lambda x: x[1, 2].numpy(), values) in space


@pytest.mark.parametrize("space", [Discrete(3, start=-1), Box(-1, 1, (), np.int32)])
def test_whole_numbers_reach_both_ends(space):
    assert set(testing.sample_space(space, frl.key(0), (50,)).tolist()) == {-1, 0, 1}


def test_the_largest_float_is_read_as_no_bound():
    top = np.finfo(np.float32).max
    assert testing.sample_space(Box(-top, top, (2,)), frl.key(0), (50,)).abs().max() < 10


@settings(SEEDED, max_examples=15)
@given(strategies.observation_spaces(), strategies.action_spaces(), strategies.keys(), st.data())
def test_td3_learns_from_any_drawn_spaces_and_batch(observation_space, action_space, key, data):
    agent = frl.agents.td3(observation_space, action_space, hidden=(4,))
    state = agent.init(key)
    batch = data.draw(strategies.batches(agent, state, observation_space))
    assert batch.action[0, 0].numpy() in action_space
    testing.assert_finite(agent.train_step(state, batch))


def test_an_on_policy_batch_is_a_rollout_with_the_agents_extras():
    def explore(state, carry, obs, key):
        return AGENT.act(state, obs, key), {"first": obs[:, 0]}, carry

    agent = dataclasses.replace(AGENT, explore=explore, learns_from="rollouts")
    batch = testing.sample_batch(agent, STATE, SPACE, frl.key(0), steps=5, size=7)
    assert isinstance(batch, frl.Rollout)
    testing.assert_shape(batch, (5, 7, ...))
    testing.assert_trees_equal(batch.extras, {"first": batch.obs[..., 0]})
    assert batch.terminated.any() and batch.truncated.any() and not batch.terminated.all()
