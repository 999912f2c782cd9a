"""One test for each of Inductor's private APIs, so that a new torch release fails here first and by name."""

import os

import pytest
import torch
from torch._inductor import config, cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode

import functional_rl as frl
from functional_rl import _torch
from functional_rl._compiler import inductor
from functional_rl._compiler.cpu import native
from functional_rl._compiler.steps import Place

pytestmark = pytest.mark.inductor


def compiled(fn, *examples, rewrite=lambda graph: None, bind=None):
    graph = _torch.trace(fn, examples)
    graph.recompile()
    inputs = [Place(x.shape, x.dtype, x.device) for x in examples]
    with config.patch(force_disable_caches=True):
        return inductor.compile_graph(
            graph, inputs, {"size_asserts": False}, rewrite, bind or native.Library().add
        )


def test_rows_stay_apart_where_inductor_takes_a_vector_of_them():
    def normalised(x, scale):
        y = (scale * x.mT).exp()
        return [y / y.sum(-1, keepdim=True) * x.mT]

    inputs = [frl.random.uniform(frl.key(0), (8, 32)), frl.random.normal(frl.key(1), (32, 8))]
    torch.testing.assert_close(list(compiled(normalised, *inputs)(*inputs)), normalised(*inputs))


def test_as_call_puts_our_function_in_the_generated_code():
    seen = []

    def kernel(x, *, out):
        seen.append(x.is_contiguous())
        torch.neg(x, out=out)

    @torch.library.custom_op("functional_rl_tests::negate", mutates_args=())
    def negate(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("the kernel stands in for this")

    negate.register_fake(lambda x: x.new_empty(x.shape))
    op = torch.ops.functional_rl_tests.negate.default
    inductor.lower(op, inductor.as_call("functional_rl_tests_negate", kernel))
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(compiled(lambda a: [negate(a)], x)(x)[0], -x) and seen == [True]


def test_as_stored_keeps_values():
    scaled = frl.jit(lambda x, count: x / (1 - 0.5**count))
    assert scaled(torch.ones(3), torch.tensor(2)).tolist() == pytest.approx([4 / 3] * 3)


def test_the_rewrite_sees_the_graph_and_bind_gets_the_kernels():
    seen, x = [], torch.ones(7)

    def bind(types, source):
        return lambda *args: seen.append((types, "kernel(" in source, args[0] is x))

    compiled(lambda a: [a.sin() * 7], x, rewrite=lambda graph: seen.append("sin" in str(graph)), bind=bind)(x)
    assert seen == [True, (["const float*", "float*"], True, True)]


def test_the_command_keeps_vector_instructions_and_names_a_missing_compiler():
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert any(flag.startswith("-DCPU_CAPABILITY_AVX") for flag in inductor.cpp_command().flags)
    with config.patch({"cpp.cxx": ("absent-c++",)}), pytest.raises(frl.InputError, match=r"absent-c\+\+"):
        inductor.cpp_command()


def test_compiling_leaves_inductor_and_the_environment_as_they_were():
    frl.jit(torch.cos)(torch.ones(3))
    environment = dict(os.environ)
    frl.jit(torch.tan)(torch.ones(3))
    assert dict(os.environ) == environment and "functional_rl" not in inductor.cache_folder().parts[-2:]
    patched = [
        AsyncCompile.cpp_pybinding,
        OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr,
        cpu_vec_isa.valid_vec_isa_list,
        *(isa.check_build for isa in cpu_vec_isa.supported_vec_isa_list),
    ]
    assert all(fn.__module__.startswith("torch.") for fn in patched)


@pytest.mark.parametrize("folder", [None, "elsewhere"])
def test_the_cache_folder_is_inductors(monkeypatch, tmp_path, folder):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / str(folder)))
    if folder is None:
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert str(inductor.cache_folder()) == cache_dir()
