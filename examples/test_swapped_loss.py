"""Property tests of a swapped critic loss. Run with `pytest`; needs the `testing` extra."""

import math

import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import softplus

import functional_rl as frl
from functional_rl.testing import strategies


def log_cosh(prediction, target):
    error = prediction - target
    return error + softplus(-2 * error) - math.log(2)


def textbook(prediction, target):
    return (prediction - target).cosh().log()


def test_it_is_pure_and_the_same_however_it_runs(variant, frl_key):
    q, target = frl.random.normal(frl_key, (2, 8))
    frl.testing.assert_pure(log_cosh, q, target)
    frl.testing.assert_numerical_gradients(log_cosh, q, target)
    frl.testing.assert_trees_close(variant(log_cosh)(q, target), textbook(q, target))


@settings(deadline=None, max_examples=25, derandomize=True)
@given(strategies.sizes(2), st.data())
def test_it_equals_the_textbook_and_keeps_members_apart(shape, data):
    q, target = (data.draw(strategies.tensors(shape)) for _ in range(2))
    frl.testing.assert_functions_agree(log_cosh, textbook, q, target)
    frl.testing.assert_population_equals_loop(log_cosh, q, target, batched=log_cosh)


def test_it_stays_finite_where_the_textbook_overflows():
    q, target = torch.tensor([-1e3, 1e3]), torch.zeros(2)
    frl.testing.assert_finite(log_cosh(q, target))
    assert textbook(q, target).isinf().all()


@pytest.mark.parametrize("law", ["pure", "finite", "population_equals_loop"])
def test_td3_still_obeys_the_laws(law):
    space = Box(-1, 1, (2,))
    frl.testing.assert_agent_laws(frl.agents.td3(space, space, hidden=(8,), critic_loss=log_cosh), space, law)


def test_an_impure_version_is_caught(frl_key):
    def in_place(prediction, target):
        prediction -= target
        return prediction.cosh().log()

    with pytest.raises(AssertionError, match="changes its argument prediction"):
        frl.testing.assert_pure(in_place, *frl.random.normal(frl_key, (2, 8)))
