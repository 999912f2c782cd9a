import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random
from functional_rl.nets.renormalization import initial_statistics, renormalize

# The first feature is near its statistics. The others hit each limit of the ratio and of the shift.
X = random.normal(frl.key(0), (16, 3)) * torch.tensor([1.5, 20, 0.05]) + torch.tensor([0.5, 40, -40])
MEAN, VARIANCE = torch.tensor([0.2, 0, 0]), torch.tensor([2.0, 1, 1])


def algorithm_1(x, r_max, d_max):
    """Ioffe (2017), with the unbiased variance and epsilon 1e-3."""
    batch_std, std = (x.var(0) + 1e-3).sqrt(), (VARIANCE + 1e-3).sqrt()
    r = (batch_std / std).clamp(1 / r_max, r_max).detach()
    d = ((x.mean(0) - MEAN) / std).clamp(-d_max, d_max).detach()
    return (x - x.mean(0)) / batch_std * r + d


@pytest.mark.parametrize(("earlier_calls", "r_max", "d_max"), [(0, 1, 0), (9, 1, 0), (10, 3, 5), (99, 3, 5)])
def test_the_output_and_gradient_follow_the_paper_before_and_after_the_warm_up(earlier_calls, r_max, d_max):
    # In float64, since centring the last feature cancels most digits of a float32.
    x, direction = X.double().requires_grad_(), random.normal(frl.key(1), X.shape).double()
    ours, _ = renormalize(x, (MEAN, VARIANCE, torch.tensor(earlier_calls)), True, 10)
    expected = algorithm_1(x, r_max, d_max)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(y, x, direction) for y in (ours, expected)))


def test_within_its_limits_training_gives_what_evaluation_gives():
    statistics = MEAN[:1], VARIANCE[:1], torch.tensor(0)
    assert_close(*(renormalize(X[:, :1], statistics, training, 0)[0] for training in (True, False)))


def test_statistics_and_evaluation_match_torchs_batch_norm():
    layer, statistics = torch.nn.BatchNorm1d(3, 1e-3, 0.01, affine=False), initial_statistics(3)
    for x in X.clone().requires_grad_().chunk(4):
        layer(x)
        _, statistics = renormalize(x, statistics, True, 2)
    assert_close(statistics, tuple(layer.buffers()))
    assert not any(x.requires_grad for x in statistics)
    assert_close(renormalize(X, statistics, False, 2), (layer.eval()(X), statistics))


def test_one_row_trains_on_the_stored_statistics():
    statistics = MEAN, VARIANCE, torch.tensor(3)
    assert_close(renormalize(X[:1], statistics, True, 10), renormalize(X[:1], statistics, False, 10))


def test_training_needs_rows_of_features():
    with pytest.raises(frl.InputError, match=r"\[B, features\]"):
        renormalize(X.view(4, 4, 3), initial_statistics(3), True, 0)
