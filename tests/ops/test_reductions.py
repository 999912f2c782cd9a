import pytest
import torch
from scipy import stats

import functional_rl as frl
from functional_rl import ops

KEY = frl.key(0)
VALUES = torch.tensor([[1.0, 8.0], [3.0, 2.0]])


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        (ops.minimum, [1, 2]),
        (ops.mean, [2, 5]),
        (ops.mean_plus_std(-1.0), [1, 2]),
        (ops.mean_plus_std(0.5), [2.5, 6.5]),
        (ops.random_subset(2), [1, 2]),
        (ops.random_subset(2, ops.mean), [2, 5]),
    ],
)
def test_members_are_reduced_and_rows_are_kept(reduce, expected):
    assert reduce(VALUES, KEY).tolist() == expected


def test_members_that_agree_have_a_finite_gradient():
    gradient = torch.func.grad(lambda x: ops.mean_plus_std(1.0)(x, KEY).sum())(torch.ones(4, 2))
    torch.testing.assert_close(gradient, torch.full((4, 2), 0.25))


def test_every_subset_is_equally_likely_and_shared_by_the_rows():
    # Each sum of distinct powers of two names one subset.
    values = (2.0 ** torch.arange(4))[:, None].expand(4, 3)
    total = ops.random_subset(2, lambda chosen, key: chosen.sum(0))
    sums = torch.vmap(total, (None, 0))(values, frl.split(KEY, 3000))
    subsets, counts = sums.unique(dim=0, return_counts=True)
    assert subsets.T.tolist() == [[3, 5, 6, 9, 10, 12]] * 3
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [0, 1.5, 3])
def test_an_impossible_subset_is_refused(size):
    with pytest.raises(frl.InputError, match="subset"):
        ops.random_subset(size)(VALUES, KEY)
