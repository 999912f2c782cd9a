"""Our own sorts, sums, convolutions and tanh against torch's, each inside one tape."""

import pytest
import torch
from torch.nn.functional import conv2d

import functional_rl as frl
from functional_rl import testing
from functional_rl.transforms.in_place import InPlace

pytestmark = pytest.mark.inductor


def as_one_tape(fn, *inputs):
    buffers = inputs, frl.tree.map(lambda x: torch.zeros(x.shape, dtype=x.dtype), fn(*inputs))
    routines = InPlace({"fn": (lambda x: (x[0], fn(*x[0])), buffers)}, {})
    assert routines._routines["fn"].members
    routines.sequence((("fn", 1),))()
    return buffers[1]


def test_sorts_and_running_sums_are_exact():
    def fn(x, whole):
        ordered = [
            tuple(x.sort(dim=axis, descending=down, stable=True)) for axis, down in [(1, False), (2, True)]
        ]
        return ordered, whole.argsort(dim=-1, stable=True), whole.cumsum(1), whole.double().cumsum(2)

    whole = frl.random.integers(frl.key(0), (1, 5, 70), -9, 9)
    x = whole.float().masked_fill(whole == 3, torch.nan).masked_fill(whole == 4, torch.inf)
    torch.testing.assert_close(as_one_tape(fn, x, whole), fn(x, whole), rtol=0, atol=0, equal_nan=True)


def test_convolutions_and_their_gradients():
    shapes = [
        ((6, 4, 3, 2), {"stride": (2, 1), "padding": (1, 2)}),
        ((4, 3, 2, 2), {"groups": 2, "stride": 3}),
    ]

    def loss(weights, x):
        for (weight, bias), (_, options) in zip(weights, shapes, strict=True):
            x = conv2d(x, weight, bias if "groups" not in options else None, **options).sin()
        return x.square().sum()

    def normal(*shape):
        return frl.random.normal(frl.key(sum(shape)), (1, *shape)) / 3

    fn = torch.vmap(torch.func.grad_and_value(loss, (0, 1)))
    inputs = [(normal(*shape), normal(shape[0])) for shape, _ in shapes], normal(3, 4, 9, 8)
    testing.assert_trees_close(as_one_tape(fn, *inputs), fn(*inputs), atol=1e-5)


def test_tanh_is_within_its_stated_error():
    x = torch.logspace(-30, 1.5, 200_000)
    special = torch.tensor([0, torch.inf, -torch.inf, torch.nan] * 8)
    x = torch.cat([special, x, -x, torch.linspace(0, 10, 200_000)])[None]
    found = as_one_tape(torch.tanh, x)
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert found.nan_to_num().abs().max() == 1
