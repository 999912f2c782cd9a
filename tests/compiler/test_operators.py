"""The operators that the back end computes itself, against torch's."""

import random

import pytest
import torch
from torch.nn.functional import conv2d

import functional_rl as frl
from functional_rl import testing
from functional_rl._compiler.cpu.expressions import where
from functional_rl._compiler.cpu.operators import PRIMITIVES
from functional_rl.transforms.in_place import InPlace
from tests.compiler import operator_samples as samples


def failures(cases):
    return [f"{case}: {x}" for case, x in samples.compare(cases) if x and not samples.is_refusal(x)]


@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_part_of_torchs_own_samples(seed):
    draw = random.Random(seed)
    with samples.quietly():
        names = draw.sample(sorted(samples.operators()), 40)
        cases = [x for name in names for x in samples.cases(name, draw.choice(samples.DTYPES[:5]), 1)]
        assert len(cases) > 20 and failures(cases) == []


def test_the_samples_catch_a_primitive_that_loses_a_nan(monkeypatch):
    def careless(builder, like, x):
        return builder.map(like, lambda i: where(x.at(i) > 0, x.at(i), 0))

    cases = list(samples.cases("nn.functional.relu", torch.float32, 2))
    assert failures(cases) == []
    monkeypatch.setitem(PRIMITIVES, "relu", careless)
    assert ["(special)" in x for x in failures(cases)] == [True] * 2


def as_one_tape(fn, *inputs):
    buffers = inputs, frl.tree.map(lambda x: torch.zeros(x.shape, dtype=x.dtype), fn(*inputs))
    routines = InPlace({"fn": (lambda x: (x[0], fn(*x[0])), buffers)}, {})
    assert routines._resident["fn"].members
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


@pytest.mark.parametrize("length", [300, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_long_sorts_are_exact(length, dtype):
    x = (frl.random.normal(frl.key(0), (1, 2, length)) * 40).round().to(dtype) * 1_000_003
    x = x.masked_fill(x == 0, torch.nan) if dtype.is_floating_point else x

    def orders(x):
        return [x.argsort(dim=2, descending=down, stable=True) for down in (False, True)]

    torch.testing.assert_close(as_one_tape(orders, x), orders(x))


def test_a_long_sum_keeps_its_accuracy():
    x = frl.random.uniform(frl.key(0), (1, 3_000_017)) + 100
    sums = as_one_tape(lambda x: (x.sum(1), x[:, 17:].view(1, -1, 16).sum(1)), x)
    expected = x.double().sum(1), x.double()[:, 17:].view(1, -1, 16).sum(1)
    torch.testing.assert_close(sums, expected, rtol=1e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt"])
def test_an_elementary_function_is_within_its_stated_error(name):
    # Every 4,099th float, and a fine grid where most arguments lie. Some are left for the scalar loop.
    every = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    special = torch.tensor([0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    x = torch.cat(
        [special, every, torch.linspace(-12, 12, 200_000), torch.linspace(-9000, 9000, 200_000), special]
    )
    fn = getattr(torch, name)
    found, expected = as_one_tape(fn, x[None])[0], fn(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=3e-45, equal_nan=True)
    assert torch.equal(found[:2].signbit(), expected[:2].signbit())
    assert name not in ("sin", "cos", "tanh", "erf") or found.nan_to_num().abs().max() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_read_and_rounded_exactly(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    between = (halves.double()[:, 1:] + halves.double()[:, :-1]).div(2).float()
    x = torch.cat([between, between * 1.0001, torch.tensor([[1.0575953, 1000.3, 70000.0, 65520.0]])], 1)

    def fn(halves, x):
        return halves.float(), x.to(dtype), x.to(dtype).float() * 2, halves * halves + halves

    torch.testing.assert_close(as_one_tape(fn, halves, x), fn(halves, x), rtol=0, atol=0, equal_nan=True)


def test_views_of_another_dtype_read_and_write_the_same_bytes():
    def fn(x):
        y = x + 1
        before = y.view(torch.int16) + 1
        y.view(torch.int32)[0, 1:5] += 1
        y.view(torch.uint8)[0, :3] = 7
        return before, y, torch.view_as_real(torch.view_as_complex(y.view(1, -1, 2)) * 1j)

    x = torch.arange(20.0)[None]
    torch.testing.assert_close(frl.jit(fn)(x), fn(x), rtol=0, atol=0)


def test_operators_that_torchs_samples_do_not_reach():
    def fn(x, whole):
        with torch.enable_grad():
            given = x[0].clone().requires_grad_()
            normal = torch.nn.functional.group_norm(given, 2, given[0, :, 0], given[1, :, 1])
            [of_groups] = torch.autograd.grad(normal.sin().sum(), given)
        shifted = whole.clone()
        shifted <<= 3
        others = of_groups, torch._weight_norm(x[0], x[0, :, :1, :1], 0)
        return [y[None] for y in others], whole >> whole % 70, whole << whole % 70, shifted

    inputs = frl.random.normal(frl.key(0), (1, 3, 4, 19)), torch.arange(-100, 100)[None] * 12_345
    torch.testing.assert_close(as_one_tape(fn, *inputs), fn(*inputs), rtol=1e-4, atol=1e-5)
