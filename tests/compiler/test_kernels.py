import itertools
import random

import pytest
import torch

from functional_rl._compiler.cpu import kernels

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="the kernel needs AVX2"
)
# Each side of the kernel's tile, vector, panel, depth and band sizes.
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 517)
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


def multiply(a, b):
    size = a.shape[0] * a.shape[1] * b.shape[2]
    memory = torch.full((size + 128,), torch.nan)
    out = memory[64:-64].view(*a.shape[:2], -1)
    kernels.run_matmul(a, b, out=out)
    assert memory[:64].isnan().all() and memory[-64:].isnan().all()
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("right", LAYOUTS)
def test_products_equal_torchs(right, dtype):
    if not kernels.can_multiply(*torch.ones(2, 1, 2, 2, dtype=dtype)):
        pytest.skip("this processor leaves such products to torch")
    choose, generator = random.Random(0).choice, torch.Generator().manual_seed(0)
    for left, n, _ in itertools.product(LAYOUTS, COLUMNS, range(2)):
        groups, m, k = choose((1, 3)), choose(ROWS), choose(DEPTHS)
        # Small whole numbers multiply and add exactly, in any order.
        a, b = (torch.randint(-4, 5, (groups, *s), generator=generator).to(dtype) for s in ((m, k), (k, n)))
        a, b = LAYOUTS[left](a), LAYOUTS[right](b)
        assert torch.equal(multiply(a, b), torch.bmm(a.float(), b.float())), (left, groups, m, k, n)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("m", "k", "n"), [(512, 3, 256), (1024, 257, 260), (1033, 20, 300)])
def test_products_whose_left_columns_lie_a_power_of_two_apart(m, k, n, threads, dtype, use_threads):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, (3, k, size), generator=generator).to(dtype) for size in (m, n))
    if not kernels.can_multiply(a.mT, b):
        pytest.skip("this processor leaves such products to torch")
    spread = torch.full((3, k, 2048), torch.nan, dtype=dtype)[..., :m].copy_(a)
    use_threads(threads)
    assert torch.equal(multiply(spread.mT, b), torch.bmm(a.mT.float(), b.float()))


def test_a_groups_product_does_not_depend_on_the_others():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(4, 33, 300, generator=generator), torch.randn(4, 300, 70, generator=generator)
    a[1], b[3] = torch.nan, torch.nan
    together = multiply(a, b)[2:3]
    assert torch.equal(together, multiply(a[2:3], b[2:3]))
    torch.testing.assert_close(together, a[2:3] @ b[2:3], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "a", [torch.ones(1, 2, 2).double(), torch.ones(1, 2, 2, device="meta"), torch.ones(1, 0, 0)]
)
def test_other_products_are_left_to_torch(a):
    assert not kernels.can_multiply(a, a)
