import itertools

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops, random


def by_definition(quantiles, atoms):
    (rows, count), total = quantiles.shape, 0
    for i, j in itertools.product(range(count), range(atoms.shape[1])):
        error = atoms[:, j] - quantiles[:, i]
        huber = torch.nn.functional.huber_loss(error, torch.zeros(rows), reduction="none")
        total = total + ((i + 0.5) / count - (error < 0).float()).abs() * huber
    return total / (count * atoms.shape[1])


def test_the_quantile_loss_of_a_worked_example():
    # Levels 1/4 and 3/4 meet errors of 0.5 and -2.5.
    loss = ops.quantile_huber(torch.tensor([[0.0, 3]]), torch.tensor([[0.5]]))
    assert loss.tolist() == [(0.25 * 0.125 + 0.25 * 2) / 2]


@pytest.mark.parametrize(("rows", "count", "atoms"), [(4, 5, 7), (3, 3, 3), (1, 1, 1)])
def test_the_quantile_loss_and_its_gradient_follow_the_definition(rows, count, atoms):
    x = 2 * random.normal(frl.key(0), (rows, count + atoms))
    quantiles, targets, weight = x[:, :count].clone().requires_grad_(), x[:, count:], torch.arange(rows) + 1.0
    ours, expected = ops.quantile_huber(quantiles, targets), by_definition(quantiles, targets)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(loss @ weight, quantiles) for loss in (ours, expected)))


def test_the_quantile_loss_is_flat_at_the_targets_quantiles():
    atoms = torch.arange(1000.0)[None] + 0.5
    quantiles = torch.tensor([[125.0, 375, 625, 875]], requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.quantile_huber(quantiles, atoms).sum(), quantiles)
    assert gradient.abs().max() < 1e-4


@pytest.mark.parametrize(("left", "right"), [((3,), (3, 2)), ((3, 2), (3,)), ((3, 2), (1, 2))])
def test_the_quantile_loss_never_broadcasts(left, right):
    with pytest.raises(frl.InputError, match=r"\[B, Q\]"):
        ops.quantile_huber(torch.zeros(left), torch.zeros(right))


@pytest.mark.parametrize(("dropped", "kept"), [(0, 6), (1, 4), (2, 2)])
def test_truncation_pools_the_members_of_each_row(dropped, kept):
    values = torch.tensor([[[3.0, 1, 2], [9, 7, 5]], [[30, 10, 20], [4, 8, 6]]])
    pooled = torch.tensor([[1.0, 2, 3, 10, 20, 30], [4, 5, 6, 7, 8, 9]])
    assert_close(ops.truncated_atoms(dropped)(values, frl.key(0)), pooled[:, :kept])


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 2)])
def test_truncation_that_would_leave_nothing_is_refused(shape):
    with pytest.raises(frl.InputError, match="dropping 2"):
        ops.truncated_atoms(2)(torch.zeros(shape), frl.key(0))
