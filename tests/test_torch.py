"""One test for each private torch API, so that a new torch release fails here first and by name."""

import pytest
import torch
from torch._inductor import config

import functional_rl as frl
from functional_rl import _torch

aten = torch.ops.aten
SET_SECOND = '#include <cstdint>\nextern "C" void kernel(float* out, int64_t n) { out[1] = n; }'


def test_trace_records_operators_and_keeps_equal_examples_apart():
    x = torch.ones(2)
    module = _torch.trace(lambda a, b: [a - b], [x, x])
    module.recompile()
    assert [node.target for node in module.graph.nodes if node.op == "call_function"] == [aten.sub.Tensor]
    assert module(3 * x, x)[0].tolist() == [2, 2]


@pytest.mark.inductor
def test_inductor_keeps_rows_apart_where_it_takes_a_vector_of_them():
    def normalised(x, scale):
        y = (scale * x.mT).exp()
        return [y / y.sum(-1, keepdim=True) * x.mT]

    inputs = [frl.random.uniform(frl.key(0), (8, 32)), frl.random.normal(frl.key(1), (32, 8))]
    with config.patch(force_disable_caches=True):
        compiled = _torch.inductor(_torch.trace(normalised, inputs), inputs, {})
    torch.testing.assert_close(list(compiled(*inputs)), normalised(*inputs))


@pytest.mark.inductor
def test_inductor_compiles_a_trace_and_lower_to_kernel_puts_our_function_in_it():
    seen = []

    def kernel(x, *, out):
        seen.append(x.is_contiguous())
        torch.neg(x, out=out)

    @torch.library.custom_op("functional_rl_tests::negate", mutates_args=())
    def negate(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("the kernel stands in for this")

    negate.register_fake(lambda x: x.new_empty(x.shape))
    op = torch.ops.functional_rl_tests.negate.default
    _torch.lower_to_kernel(op, "functional_rl_tests_negate", kernel)
    x = torch.arange(6.0).view(2, 3)
    module = _torch.trace(lambda a: [negate(a)], [x])
    module.recompile()
    assert torch.equal(_torch.inductor(module, [x], {"size_asserts": False})(x)[0], -x)
    assert seen == [True]


@pytest.mark.inductor
def test_inductor_hands_its_kernels_to_bind_and_only_during_that_call():
    from torch._inductor.async_compile import AsyncCompile

    seen, x = [], torch.ones(7)

    def bind(types, source):
        return lambda *args: seen.append((types, "kernel(" in source, args[0] is x))

    _torch.inductor(_torch.trace(lambda a: [a.sin() * 7], [x]), [x], {}, bind)(x)
    assert seen == [(["const float*", "float*"], True, True)]
    with config.patch(compile_threads=1):
        AsyncCompile().cpp_pybinding(["float*", "int64_t"], SET_SECOND)(x, 7)
    assert x[1] == 7 and len(seen) == 1


def test_allowing_only_views_stops_at_a_copy():
    x = torch.ones(2, 3)
    with _torch.allowing_only_views(KeyError):
        assert x.unbind()[1].contiguous().reshape(3, 1).storage_offset() == 3
        with pytest.raises(KeyError, match="clone"):
            x.T.reshape(6)


def test_require_cpp_compiler_names_the_one_that_it_tried():
    _torch.require_cpp_compiler()
    with config.patch({"cpp.cxx": ("absent-c++",)}), pytest.raises(frl.InputError, match=r"absent-c\+\+"):
        _torch.require_cpp_compiler()


@pytest.mark.inductor
def test_load_cpp_passes_tensors_as_pointers():
    out = torch.zeros(2)
    _torch.load_cpp(SET_SECOND, ["float*", "int64_t"])(out, 7)
    assert out.tolist() == [0, 7]


def test_inside_transform_sees_vmap_grad_and_tracing():
    seen = []

    def look(x):
        seen.append(_torch.inside_transform())
        return x.sum()

    for transformed in (torch.vmap(look), torch.func.grad(look), lambda x: _torch.trace(look, [x]), look):
        transformed(torch.ones(2))
    assert seen == [True, True, True, False]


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

    nodes = _torch.trace(writes, [torch.ones(2)]).graph.nodes
    assert [str(node.target) for node in nodes if _torch.written_nodes(node)] == [
        "aten.mul_.Tensor",
        "aten.add.out",
    ]


@pytest.mark.inductor
def test_trust_cpu_flags_keeps_vector_instructions_and_lower_to_stored_keeps_values():
    from torch._inductor import cpu_vec_isa

    own_check = cpu_vec_isa.VecISA.check_build
    _torch.trust_cpu_flags()
    assert cpu_vec_isa.VecISA.check_build is own_check
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert cpu_vec_isa.pick_vec_isa().bit_width() >= 256
    scaled = frl.jit(lambda x, count: x / (1 - 0.5**count))
    assert scaled(torch.ones(3), torch.tensor(2)).tolist() == pytest.approx([4 / 3] * 3)


def test_empty_on_cpu_makes_an_ordinary_tensor_whatever_the_default_device():
    with torch.device("meta"):
        x = _torch.empty_on_cpu((2, 3), (3, 1), torch.int64)
    assert x.is_cpu and x.is_contiguous() and x.untyped_storage().nbytes() == 48
    assert x.fill_(7).tolist() == [[7] * 3] * 2
