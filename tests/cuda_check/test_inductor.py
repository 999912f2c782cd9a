"""One test for each of Inductor's private APIs, so that a new torch release fails here first and by name."""

import contextlib
import os

import pytest
import torch
from torch._inductor import config

from functional_rl._compiler import gpu as back_end
from functional_rl._compiler import inductor, overwrites
from tests.cuda_check.pretend_gpu import KERNEL


def test_the_guards_see_the_graph_once_its_copies_are_dropped(gpu, monkeypatch):
    seen = []

    def make_safe(graph):
        seen.extend(str(node.target) for node in graph.nodes if node.op == "call_function")

    monkeypatch.setattr(overwrites, "make_safe", make_safe)
    gpu.assert_equals_the_cpu(
        torch.sin, torch.ones(3), compiled=gpu.jit(lambda x: x.clone().sin(), donate=True)
    )
    assert seen == ["aten.sin.default", "aten.copy_.default"]


def test_as_buffer_keeps_a_value_out_of_the_kernel_that_stores_it(gpu):
    x = torch.arange(9.0)
    assert torch.equal(gpu.jit(lambda x: x.flip(0), donate=True)(x), x.flip(0))
    assert len(KERNEL.findall(gpu.code[0])) == 2


def test_as_rounding_rounds_inside_one_kernel(gpu):
    x = torch.tensor([1.0575953, 1000.3, 70000.0])
    assert torch.equal(gpu.jit(lambda x: x.half().float() * 2)(x), x.half().float() * 2)
    assert len(KERNEL.findall(gpu.code[0])) == 1


def test_a_layer_norm_compiles_only_if_sizes_are_accepted_as_constants(gpu, monkeypatch):
    def normalised(x):
        return torch.nn.functional.layer_norm(x, [64])

    x = torch.arange(192.0).view(3, 64).cos()
    gpu.assert_equals_the_cpu(normalised, x)
    monkeypatch.setattr(inductor, "_accepting_sizes_as_constants", contextlib.nullcontext)
    with pytest.raises(Exception, match="sympy"):
        gpu.jit(normalised)(x)


def test_every_rewrite_of_loops_is_known():
    switches = {name for name, value in config.get_config_copy().items() if isinstance(value, bool)}
    assert {name for name in switches if name.startswith("loop_")} <= set(inductor._LOOP_REWRITES)


def test_compiling_leaves_inductor_and_the_environment_as_they_were(gpu):
    gpu.jit(torch.cos)(torch.ones(3))
    environment, settings = (
        dict(os.environ),
        {name: config.get_config_copy()[name] for name in back_end.OPTIONS},
    )
    gpu.jit(torch.tan)(torch.ones(3))
    assert dict(os.environ) == environment and settings.items() <= config.get_config_copy().items()


def test_a_product_with_zero_keeps_a_nan(gpu):
    def products(x, counts):
        return x * 0, 0 * x, x * False, x.clone().mul_(0), x * 0.0, x * torch.zeros_like(x), x - x, counts * 0

    given = torch.tensor([torch.nan, torch.inf, -1.0]), torch.tensor([3])
    torch.testing.assert_close(gpu.jit(products)(*given), products(*given), equal_nan=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, i: table.index_select(-2, i),
        lambda table, i: torch.nn.functional.embedding(i, table),
        lambda table, i: table.index_add(0, i, table[:1], alpha=2),
        lambda table, i: table.clone().index_copy_(0, i, table[:1]),
        lambda table, i: table.gather(0, i[None]),
        lambda table, i: table.scatter(0, i[None], 7.0),
    ],
)
def test_a_negative_index_raises_wherever_torch_refuses_one(gpu, use):
    table, compiled = torch.arange(6.0).view(3, 2), gpu.jit(use)
    gpu.assert_equals_the_cpu(use, table, torch.tensor([2]), compiled=compiled)
    with pytest.raises(Exception, match="index out of bounds"):
        compiled(table, torch.tensor([-1]))
