import pytest
import torch

import functional_rl as frl
from functional_rl import _threefry, _torch, random
from functional_rl._compiler import rewrites


def sped_up(fn, *examples):
    module = _torch.trace(fn, examples)
    rewrites.speed_up(module)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(3, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1), (4, 4, 1)])
def test_rewritten_products_equal_torchs(m, k, n, dtype):
    def products(a, b):
        return [
            a @ b,
            a[0] @ b[1],
            torch.addmm(b[0, 0], a[0], b[1]),
            torch.addmm(b[0, 0], a[0], b[1], alpha=2),
        ]

    # Quarters multiply exactly in bfloat16 too, however often a variant rounds.
    a, b = (
        random.normal(frl.key(i), (2, *s)).mul(4).round().div(4).to(dtype)
        for i, s in enumerate([(m, k), (k, n)])
    )
    module = sped_up(products, a, b)
    module.recompile()
    torch.testing.assert_close(module(a, b), products(a, b))


def test_off_the_cpu_threefry_becomes_tensor_operators_with_the_same_bits():
    def draws(keys):
        return [torch.vmap(frl.split)(keys), random.integers(frl.fold_in(keys, 3), (5,), 0, 1000)]

    keys = frl.split(frl.key(0), 3)
    module = sped_up(draws, keys.to("meta"))
    for node in module.graph.nodes:
        assert node.target is not _threefry.threefry
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    module.recompile()
    torch.testing.assert_close(module(keys), draws(keys))


def merged(fn, *examples):
    module = _torch.trace(fn, examples)
    rewrites.merge_repeats(module)
    module.recompile()
    return module


def test_equal_operations_are_computed_once():
    module = merged(lambda x: [x.exp() + x.exp() * 2, x.exp() * 2.5], torch.ones(2))
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)) == 1
    torch.testing.assert_close(module(torch.zeros(2)), [torch.full((2,), 3.0), torch.full((2,), 2.5)])


def test_operations_are_not_merged_across_a_write():
    def writes(x):
        first, second = x + 1, x + 1
        before = first * 2
        first[0] += 10
        return [before, first * 2, second]

    torch.testing.assert_close(merged(writes, torch.ones(2))(torch.zeros(2)), writes(torch.zeros(2)))


def test_a_write_to_a_tensor_from_outside_is_refused():
    total = torch.zeros(2)
    for fn in (lambda x: total.add_(x) + 1, lambda x: total[:1].add_(x[:1]) + 1):
        with pytest.raises(frl.InputError, match="from outside"):
            frl.jit(fn)(torch.ones(2))
    assert not total.any()
