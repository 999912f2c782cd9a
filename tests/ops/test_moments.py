import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl.ops.moments import Moments


def exact(x):
    x = x.double()
    return Moments(x.new_tensor(len(x)), x.mean(0), x.var(0, correction=0))


def taken_in(*pieces):
    moments = Moments.empty(pieces[0].shape[1:], "cpu")
    for piece in pieces:
        moments = moments.updated(piece, torch.ones(len(piece), dtype=torch.bool))
    return moments


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize("centre", [0.0, 1e6])
def test_pieces_give_the_moments_of_the_whole(shape, centre):
    x = centre + random.normal(frl.key(0), (50, *shape))
    assert_close(taken_in(*x.split([1, 20, 3, 26])), exact(x), rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_any_dtype_is_taken_in(dtype):
    x = torch.tensor([0, 1, 1, 1]).to(dtype)
    assert_close(taken_in(x), exact(x))


def test_rows_that_do_not_count_change_nothing():
    x, counted = torch.tensor([1.0, torch.nan, 5.0]), torch.tensor([True, False, True])
    empty = Moments.empty((), "cpu")
    moments = empty.updated(x, counted)
    assert [float(v) for v in moments] == [2, 3, 4]
    for before in (empty, moments):
        assert_close(before.updated(x, counted & False), before, rtol=0, atol=0)


def test_a_late_sample_still_counts():
    old = Moments(*torch.tensor([1e9, 1.0, 1.0], dtype=torch.float64))
    new = old.updated(torch.tensor([2.0]), torch.tensor([True]))
    assert new.rows == 1e9 + 1
    assert float(new.mean - 1) == pytest.approx(1e-9, rel=1e-5)


def test_each_member_has_its_own_under_jit():
    x, counted = random.normal(frl.key(0), (3, 3, 3)), torch.ones(3, 3, dtype=torch.bool).tril()
    got = frl.jit(tree.vmap(Moments.updated))(tree.stack([Moments.empty((3,), "cpu")] * 3), x, counted)
    assert_close(got, tree.stack([exact(rows[mask]) for rows, mask in zip(x, counted, strict=True)]))
