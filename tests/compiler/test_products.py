"""The matrix product at each edge of its tiles, and what it fuses."""

import itertools
import random
from array import array

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler.cpu import fusion, lowering, native, segment, tape
from functional_rl._compiler.cpu.operators import products
from functional_rl._compiler.cpu.statements import Product

# Each side of the kernel's tile, vector, panel, depth and band sizes.
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 97, 517)
DEPTHS = (1, 7, 8, 15, 16, 17, 256, 257, 530)
COLUMNS = (1, 7, 8, 9, 15, 16, 17, 32, 33, 48, 63, 64, 65, 128, 130)


def padded(x):
    """The same numbers amid NaNs, which spoil any result that reads outside them."""
    frame = torch.full([size + 3 for size in x.shape], torch.nan, dtype=x.dtype)
    return frame[1:-2, 1:-2, 1:-2].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "padded": padded,
    "padded-transposed": lambda x: padded(x.mT).mT,
    "odd-start": lambda x: torch.cat([x.new_full((1,), torch.nan), x.flatten()])[1:].view(x.shape),
    "groups-last": lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "shared-by-groups": lambda x: x[:1].expand_as(x),
    "one-number": lambda x: x[:1, :1, :1].expand_as(x),
}


FINISHES = {
    None: lambda y, _: y,
    "relu": lambda y, _: y.relu(),
    "tanh": lambda y, _: y.tanh(),
    "relu_slope": lambda y, activated: y * (activated > 0),
    "tanh_slope": lambda y, activated: y * (1 - activated**2),
}


def multiply(a, b, bias=None, finish=None, activated=None, parts=1, paired=False):
    """The kernel itself, which writes amid NaNs that must stay."""
    memory = torch.full((a.shape[0] * a.shape[1] * b.shape[2] + 128,), torch.nan, dtype=a.dtype)
    out, kernel = memory[64:-64].view(*a.shape[:2], -1), segment.matmul(a.dtype, paired)
    pointers = [0 if x is None else x.data_ptr() for x in (a, b, bias, activated, out)]
    more = [0 if bias is None else bias.stride(0), list(FINISHES).index(finish)]
    words = array("q", [*pointers, *out.shape, a.shape[2], *a.stride(), *b.stride(), *more])
    for part in range(parts):
        assert not tape._KERNEL(native.addresses([kernel])[kernel])(tape.address(words), part, parts)
    assert memory[:64].isnan().all() and memory[-64:].isnan().all()
    return out


def whole_numbers(generator, *shape, dtype=torch.float32):
    """Small ones multiply and add exactly, in any order."""
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("right", LAYOUTS)
def test_products_equal_torchs(right, dtype):
    choose, generator = random.Random(0).choice, torch.Generator().manual_seed(0)
    for left, n, _ in itertools.product(LAYOUTS, COLUMNS, range(2)):
        groups, m, k = choose((1, 3)), choose(ROWS), choose(DEPTHS)
        shapes = (m, k), (k, n), (1, n), (m, n)
        a, b, bias, activated = (whole_numbers(generator, groups, *shape, dtype=dtype) for shape in shapes)
        a, b, bias = LAYOUTS[left](a), LAYOUTS[right](b), choose([None, padded(bias)])
        finish = choose(list(FINISHES)) if dtype == torch.float32 else None
        found = multiply(a, b, bias, finish, activated if "slope" in str(finish) else None, choose((1, 2, 5)))
        expected = FINISHES[finish](a @ b + (0 if bias is None else bias), activated)
        assert (found - expected).abs().max() <= 4e-7 * (finish == "tanh"), (left, groups, m, k, n, finish)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("m", "k", "n"), [(512, 3, 256), (1024, 257, 260), (1033, 20, 300)])
def test_products_whose_left_columns_lie_a_power_of_two_apart(m, k, n, parts):
    generator = torch.Generator().manual_seed(0)
    a, b = (whole_numbers(generator, 3, k, size) for size in (m, n))
    spread = torch.full((3, k, 2048), torch.nan)[..., :m].copy_(a)
    assert torch.equal(multiply(spread.mT, b, parts=parts), a.mT @ b)


def test_a_groups_product_does_not_depend_on_the_others():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(4, 33, 300, generator=generator), torch.randn(4, 300, 70, generator=generator)
    a[1], b[3] = torch.nan, torch.nan
    together = multiply(a, b)[2:3]
    assert torch.equal(together, multiply(a[2:3], b[2:3]))
    assert_close(together, a[2:3] @ b[2:3], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("instructions", [None, "pairs", "amx"])
def test_products_of_bfloat16_with_each_kind_of_processor(instructions, monkeypatch):
    """Without the instruction for pairs, the kernel does the same with two others."""
    monkeypatch.setattr(products, "bfloat16_instructions", lambda: instructions)
    monkeypatch.setattr(lowering, "_decompositions", {})
    generator = torch.Generator().manual_seed(0)
    a, b = (whole_numbers(generator, 2, 19, 19, dtype=torch.bfloat16) for _ in range(2))

    def fn(a, b):
        return a @ b, a.mT @ b.mT, a[:, :, :6] @ b[:, :6], a @ b[:, :, :3]

    assert_close(frl.jit(fn)(a, b), fn(a, b), atol=0, rtol=0)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_layers_bias_activation_and_slope_are_part_of_its_products(activation, monkeypatch):
    def loss(layers, x):
        for weight, bias in layers:
            x = getattr(torch, activation)(x @ weight + bias)
        return x.sum()

    seen, fused = [], fusion.fused
    monkeypatch.setattr(fusion, "fused", lambda *args: seen.extend(own := fused(*args)) or own)
    fn, normal = (
        torch.vmap(torch.func.grad(loss)),
        lambda *shape: frl.random.normal(frl.key(sum(shape)), shape) / 4,
    )
    inputs = [(normal(2, 20, 33), normal(2, 33)), (normal(2, 33, 17), normal(2, 17))], normal(2, 19, 20)
    assert_close(frl.jit(fn)(*inputs), fn(*inputs))
    finishes = [(bool(x.bias), x.finish) for x in seen if isinstance(x, Product) and x.finish]
    assert finishes == [(True, activation), (True, activation), (False, f"{activation}_slope")]
