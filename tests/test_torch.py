"""One test for each private torch API, so that a new torch release fails here first and by name."""

import pytest
import torch

import functional_rl as frl
from functional_rl import _torch
from functional_rl._tracer.recording import trace

aten = torch.ops.aten


def test_write_count_grows_with_writes_through_views():
    x = torch.zeros(2)
    before = _torch.write_count(x)
    x.add(1)
    assert _torch.write_count(x) == before
    x[0].add_(1)
    assert _torch.write_count(x) > before
    with torch.inference_mode():
        assert _torch.write_count(torch.zeros(2)) == 0


def test_draws_numbers_looks_at_the_switches():
    x, attention = torch.ones(2), aten._scaled_dot_product_flash_attention_for_cpu.default
    assert _torch.draws_numbers(aten.randn.default, ([2],), {})
    assert _torch.draws_numbers(aten.native_dropout.default, (x, 0.5, True), {})
    assert _torch.draws_numbers(attention, (x, x, x), {"dropout_p": 0.1})
    assert not _torch.draws_numbers(aten.native_dropout.default, (x, 0.5, False), {})
    assert not _torch.draws_numbers(attention, (x, x, x), {})
    assert not _torch.draws_numbers(aten.add.Tensor, (x, x), {})


def test_refusing_generators_stops_draws_only():
    with _torch.refusing_generators():
        assert torch.ones(2).sum() == 2
        with pytest.raises(frl.InputError, match="generator"):
            torch.rand(2)


def test_module_internals_leave_out_a_layers_own_attributes():
    assert vars(torch.nn.Dropout()).keys() - _torch.MODULE_INTERNALS == {"p", "inplace"}


def test_copy_all_takes_mixed_dtypes_and_nothing():
    sources = [torch.tensor([0.5]), torch.tensor(2**60 + 1), torch.tensor([True])]
    destinations = [torch.zeros_like(x) for x in sources]
    _torch.copy_all([], [])
    _torch.copy_all(destinations, sources)
    torch.testing.assert_close(destinations, sources, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_without_vmap_fallback_raises_inside_the_block_only():
    histograms = torch.vmap(lambda x: torch.histc(x, 2))
    with pytest.raises(RuntimeError, match="fallback"), _torch.without_vmap_fallback():
        histograms(torch.eye(2))
    assert histograms(torch.eye(2)).tolist() == [[1, 1], [1, 1]]


def test_written_nodes_lists_in_place_and_out_arguments():
    def writes(x):
        y = x + 1
        return [y.mul_(2), torch.add(x, x, out=x.new_empty(2))]

    nodes = trace(writes, [torch.ones(2)]).nodes
    assert [str(node.target) for node in nodes if _torch.written_nodes(node)] == [
        "aten.mul_.Tensor",
        "aten.add.out",
    ]


def test_empty_on_cpu_makes_an_ordinary_tensor_whatever_the_default_device():
    with torch.device("meta"):
        x = _torch.empty_on_cpu((2, 3), (3, 1), torch.int64)
    assert x.is_cpu and x.is_contiguous() and x.untyped_storage().nbytes() == 48
    assert x.fill_(7).tolist() == [[7] * 3] * 2


def test_schemas_tell_what_an_operator_writes_and_returns():
    assert _torch.written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert _torch.returns_argument(aten.add_.Tensor)
    assert not _torch.returns_argument(aten._native_batch_norm_legit.default)
    views = [_torch.as_view(op) for op in (aten.squeeze_.dim, aten.resize_.default, aten.add_.Tensor)]
    assert views == [aten.squeeze.dim, None, None]


def test_alike_compares_all_but_the_values():
    x = torch.ones(2, 2)
    is_alike = _torch.alike([x])
    assert is_alike(x * 2) and _torch.alike([])()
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
    assert _torch.negated(x).tolist() == [-1, -1] and _torch.negated(x).data_ptr() == x.data_ptr()


def test_without_autocast_holds_inside_the_block_only():
    with torch.autocast("cpu", torch.bfloat16):
        with _torch.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16


def test_gradient_hooks_are_found_by_the_name_of_their_method():
    layer = torch.nn.Linear(1, 1)
    assert not (
        _torch.backward_hook(layer) or _torch.tensor_hook(layer.bias) or _torch.global_backward_hooks()
    )
    layer.register_full_backward_hook(print)
    layer.bias.register_post_accumulate_grad_hook(print)
    assert _torch.backward_hook(layer) == "register_full_backward_hook"
    assert _torch.tensor_hook(layer.bias) == "register_post_accumulate_grad_hook"
    with torch.nn.modules.module.register_module_full_backward_pre_hook(print):
        assert _torch.global_backward_hooks() == ["register_module_full_backward_pre_hook"]
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert _torch.saved_tensor_hooks() == (abs, print)
    assert _torch.saved_tensor_hooks() is None
