"""One test for each private torch API, so that a new torch release fails here first and by name."""

import pytest
import torch

import functional_rl as frl
from functional_rl._base import torch_internals
from functional_rl._base.tracer.recording import trace

aten = torch.ops.aten


def test_write_count_grows_with_writes_through_views():
    x = torch.zeros(2)
    before = torch_internals.write_count(x)
    x.add(1)
    assert torch_internals.write_count(x) == before
    x[0].add_(1)
    assert torch_internals.write_count(x) > before
    with torch.inference_mode():
        assert torch_internals.write_count(torch.zeros(2)) == 0


def test_draws_numbers_looks_at_the_switches():
    x, attention = torch.ones(2), aten._scaled_dot_product_flash_attention_for_cpu.default
    assert torch_internals.draws_numbers(aten.randn.default, ([2],), {})
    assert torch_internals.draws_numbers(aten.native_dropout.default, (x, 0.5, True), {})
    assert torch_internals.draws_numbers(attention, (x, x, x), {"dropout_p": 0.1})
    assert not torch_internals.draws_numbers(aten.native_dropout.default, (x, 0.5, False), {})
    assert not torch_internals.draws_numbers(attention, (x, x, x), {})
    assert not torch_internals.draws_numbers(aten.add.Tensor, (x, x), {})


def test_refusing_generators_stops_draws_only():
    with torch_internals.refusing_generators():
        assert torch.ones(2).sum() == 2
        with pytest.raises(frl.InputError, match="generator"):
            torch.rand(2)


def test_module_internals_leave_out_a_layers_own_attributes():
    assert vars(torch.nn.Dropout()).keys() - torch_internals.MODULE_INTERNALS == {"p", "inplace"}


def test_copy_all_takes_mixed_dtypes_and_nothing():
    sources = [torch.tensor([0.5]), torch.tensor(2**60 + 1), torch.tensor([True])]
    destinations = [torch.zeros_like(x) for x in sources]
    torch_internals.copy_all([], [])
    torch_internals.copy_all(destinations, sources)
    torch.testing.assert_close(destinations, sources, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_without_vmap_fallback_raises_inside_the_block_only():
    histograms = torch.vmap(lambda x: torch.histc(x, 2))
    with pytest.raises(RuntimeError, match="fallback"), torch_internals.without_vmap_fallback():
        histograms(torch.eye(2))
    assert histograms(torch.eye(2)).tolist() == [[1, 1], [1, 1]]


def test_written_nodes_lists_in_place_and_out_arguments():
    def writes(x):
        y = x + 1
        return [y.mul_(2), torch.add(x, x, out=x.new_empty(2))]

    nodes = trace(writes, [torch.ones(2)]).nodes
    assert [str(node.target) for node in nodes if torch_internals.written_nodes(node)] == [
        "aten.mul_.Tensor",
        "aten.add.out",
    ]


def test_empty_on_cpu_makes_an_ordinary_tensor_whatever_the_default_device():
    with torch.device("meta"):
        x = torch_internals.empty_on_cpu((2, 3), (3, 1), torch.int64)
    assert x.is_cpu and x.is_contiguous() and x.untyped_storage().nbytes() == 48
    assert x.fill_(7).tolist() == [[7] * 3] * 2


def test_schemas_tell_what_an_operator_writes_and_returns():
    assert torch_internals.written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert torch_internals.returns_argument(aten.add_.Tensor)
    assert not torch_internals.returns_argument(aten._native_batch_norm_legit.default)
    views = [
        torch_internals.as_view(op) for op in (aten.squeeze_.dim, aten.resize_.default, aten.add_.Tensor)
    ]
    assert views == [aten.squeeze.dim, None, None]


def test_alike_compares_all_but_the_values():
    x = torch.ones(2, 2)
    is_alike = torch_internals.alike([x])
    assert is_alike(x * 2) and torch_internals.alike([])()
    others = [
        x.T,
        x[:1],
        x.double(),
        x.to("meta"),
        x.to_sparse(),
        torch.nn.Parameter(x, False),
        torch._neg_view(x),
    ]
    assert not any(map(is_alike, [*others, x.clone().requires_grad_()]))


def test_negated_stands_for_the_opposite_without_a_copy():
    x = torch.ones(2)
    assert (
        torch_internals.negated(x).tolist() == [-1, -1]
        and torch_internals.negated(x).data_ptr() == x.data_ptr()
    )


def test_without_autocast_holds_inside_the_block_only():
    with torch.autocast("cpu", torch.bfloat16):
        with torch_internals.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16


def test_gradient_hooks_are_found_by_the_name_of_their_method():
    layer = torch.nn.Linear(1, 1)
    assert not (
        torch_internals.backward_hook(layer)
        or torch_internals.tensor_hook(layer.bias)
        or torch_internals.global_backward_hooks()
    )
    layer.register_full_backward_hook(print)
    layer.bias.register_post_accumulate_grad_hook(print)
    assert torch_internals.backward_hook(layer) == "register_full_backward_hook"
    assert torch_internals.tensor_hook(layer.bias) == "register_post_accumulate_grad_hook"
    with torch.nn.modules.module.register_module_full_backward_pre_hook(print):
        assert torch_internals.global_backward_hooks() == ["register_module_full_backward_pre_hook"]
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert torch_internals.saved_tensor_hooks() == (abs, print)
    assert torch_internals.saved_tensor_hooks() is None
