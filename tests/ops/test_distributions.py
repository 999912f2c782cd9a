import pytest
import torch
from scipy import stats
from torch import distributions as oracle
from torch.testing import assert_close

import functional_rl as frl
from functional_rl.ops.distributions import Categorical, Deterministic, Gaussian, SquashedGaussian, pick

KEY = frl.key(0)
MEAN, LOG_STD = 0.5 * torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
NORMAL = oracle.Independent(oracle.Normal(MEAN, LOG_STD.exp()), 1)


def test_a_deterministic_sample_is_the_action():
    action, log_prob = Deterministic(MEAN).sample(KEY)
    assert_close((action, log_prob, Deterministic(MEAN).mode()), (MEAN, torch.zeros(5), MEAN))


def test_a_log_probability_is_summed_over_dimensions():
    zeros = torch.zeros(4, 3)
    assert_close(Gaussian(zeros, zeros).log_prob(zeros), torch.full((4,), -2.7568), atol=1e-4, rtol=0)


def test_gaussian_matches_torch():
    ours = Gaussian(MEAN, LOG_STD)
    action, log_prob = ours.sample(KEY)
    assert_close([log_prob, ours.log_prob(action)], [NORMAL.log_prob(action)] * 2)
    assert_close((ours.entropy(), ours.mode()), (NORMAL.entropy(), NORMAL.mode))


def test_a_deviation_may_be_shared_by_the_rows():
    ours, expected = Gaussian(MEAN, LOG_STD[0]), oracle.Normal(MEAN, LOG_STD[0].exp())
    assert_close(ours.entropy(), expected.entropy().sum(1))
    assert_close(ours.log_prob(-MEAN), expected.log_prob(-MEAN).sum(1))


def test_gaussian_samples_have_its_mean_and_deviation():
    action = Gaussian(torch.full((5000, 2), 3.0), torch.tensor(0.5).log()).sample(KEY).action
    assert stats.kstest(action.flatten(), stats.norm(3, 0.5).cdf).pvalue > 1e-3


def test_gradients_flow_through_a_sample():
    gradients = torch.func.grad(lambda d: d.sample(KEY).action.sum())(Gaussian(MEAN, LOG_STD))
    assert_close(gradients.mean, torch.ones(5, 3))
    assert_close(gradients.log_std, Gaussian(MEAN, LOG_STD).sample(KEY).action - MEAN)


def test_squashed_gaussian_matches_torch():
    ours = SquashedGaussian(MEAN, LOG_STD)
    action, log_prob = ours.with_noise(torch.linspace(-1, 1, 15).view(5, 3))
    expected = oracle.TransformedDistribution(NORMAL, oracle.TanhTransform()).log_prob(action)
    assert_close([log_prob, ours.log_prob(action)], [expected] * 2, atol=1e-4, rtol=0)
    assert_close(ours.mode(), MEAN.tanh())
    assert_close(ours.sample(KEY).action, Gaussian(MEAN, LOG_STD).sample(KEY).action.tanh())


def test_the_squashed_density_is_exact_where_tanh_has_rounded_to_one():
    density = torch.func.grad_and_value(lambda d: d.with_noise(torch.zeros(1, 1)).log_prob.sum())
    gradients, value = density(SquashedGaussian(torch.full((1, 1), 20.0), torch.zeros(1, 1)))
    assert value.item() == pytest.approx(37.6948, abs=1e-4)
    assert [gradients.mean.item(), gradients.log_std.item()] == pytest.approx([2, -1])


def test_data_actions_on_the_bounds_have_finite_densities():
    density = torch.func.grad_and_value(lambda d: d.log_prob(MEAN.sign()).sum())
    assert all(x.isfinite().all() for x in frl.tree.leaves(density(SquashedGaussian(MEAN, LOG_STD))))


def test_categorical_matches_torch_with_a_masked_action():
    logits = MEAN.index_fill(1, torch.tensor([1]), -torch.inf)
    ours, expected = Categorical(logits), oracle.Categorical(logits=logits)
    action, log_prob = ours.sample(KEY)
    assert_close((log_prob, ours.entropy()), (expected.log_prob(action), expected.entropy()))
    assert_close(ours.mode(), expected.mode)


def test_categorical_samples_follow_the_probabilities():
    logits = torch.tensor([0.1, 0.0, 0.3, 0.6]).log().expand(10_000, 4)
    counts = Categorical(logits).sample(KEY).action.bincount()
    assert counts[1] == 0 and stats.chisquare(counts[[0, 2, 3]], [1000, 3000, 6000]).pvalue > 1e-3


def test_pick_marks_an_index_out_of_range():
    picked = pick(torch.arange(8.0).view(4, 2), torch.tensor([1, 0, 2, -1]))
    assert_close(picked, torch.tensor([1, 2, torch.nan, torch.nan]), equal_nan=True)


@pytest.mark.parametrize(
    "distribution", [Gaussian(MEAN, LOG_STD), SquashedGaussian(MEAN, LOG_STD), Categorical(MEAN)]
)
def test_an_action_of_the_wrong_shape_is_refused(distribution):
    with pytest.raises(frl.InputError, match=r"\[5, 1\]"):
        distribution.log_prob(torch.zeros(5, 1))
