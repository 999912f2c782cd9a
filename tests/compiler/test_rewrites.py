import pytest
import torch

import functional_rl as frl
from functional_rl import random
from functional_rl._base.tracer.recording import trace
from functional_rl._compiler import pruning, rewrites


def traced(fn, examples):
    graph = trace(fn, examples)
    return torch.fx.GraphModule({x.target: x.meta["tensor"] for x in graph.find_nodes(op="get_attr")}, graph)


def prepared(fn, *examples):
    module = traced(fn, examples)
    rewrites.prepare(module)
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
    module = prepared(products, a, b)
    torch.testing.assert_close(module(a, b), products(a, b))


def test_rounding_follows_each_half_precision_result_and_changes_no_number():
    def halves(x):
        y = x.half() * 3
        y[1:].add_(0.1)
        return [y.index_put((torch.tensor([0]),), y[2]), x * 3]

    x = torch.tensor([1.0575953, 1000.3, -0.3])
    module = prepared(halves, x)
    # The cast, the product and the sum. Views and indexed writes make no new numbers.
    assert len(module.graph.find_nodes(op="call_function", target=rewrites.rounded)) == 3
    torch.testing.assert_close(module(x), halves(x), rtol=0, atol=0)


def test_a_product_with_zero_keeps_a_nan():
    def products(x, counts):
        return x * 0, 0 * x, x * False, x.clone().mul_(0), x * 0.0, x * torch.zeros_like(x), x - x, counts * 0

    given = torch.tensor([torch.nan, torch.inf, -1.0]), torch.tensor([3])
    torch.testing.assert_close(frl.jit(products)(*given), products(*given), equal_nan=True)


def test_a_negative_index_raises_wherever_torch_refuses_one():
    table = torch.arange(6.0).view(3, 2)
    uses = [
        lambda i: table.index_select(-2, i),
        lambda i: torch.nn.functional.embedding(i, table),
        lambda i: table.index_add(0, i, table[:1], alpha=2),
        lambda i: table.clone().index_copy_(0, i, table[:1]),
        lambda i: table.gather(0, i[None]),
        lambda i: table.scatter(0, i[None], 7.0),
    ]
    compiled = frl.jit(lambda rows: [use(row) for use, row in zip(uses, rows, strict=True)])
    good = torch.full((len(uses), 1), 2)
    torch.testing.assert_close(compiled(good), compiled.fn(good))
    for position, use in enumerate(uses):
        with pytest.raises((IndexError, RuntimeError)):
            use(torch.tensor([-1]))
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            compiled(frl.tree.put(good, position, -1))


def merged(fn, *examples):
    module = traced(fn, examples)
    pruning.merge_repeats(module.graph)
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


def test_running_statistics_move_although_the_normalised_batch_is_unused():
    def statistics(x):
        mean, variance = torch.zeros(2), torch.ones(2)
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
        return mean, variance

    x = torch.tensor([[1.0, 2.0], [5.0, 0.0]])
    torch.testing.assert_close(frl.jit(statistics)(x), statistics(x))


def test_a_view_of_a_python_number_is_traced():
    slope, x = torch.func.grad(lambda x: (torch.fft.rfft(x) * 2j).abs().sum()), torch.tensor([1.0, 2.0, 4.0])
    torch.testing.assert_close(frl.jit(slope)(x), slope(x))
