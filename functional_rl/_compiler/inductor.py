"""Every private API of Inductor, torch's compiler, that the library uses. Each has a test.

Inductor is imported on first use, because that takes seconds. Its patches hold only while `jit` compiles.
"""

import contextlib
import copy
import functools
import getpass
import os
import re
import shlex
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import fx

from functional_rl._torch import FlatFn, without_autocast
from functional_rl.errors import InputError

# Takes the argument types and the source of a C++ kernel, and returns what calls it.
Bind = Callable[[Sequence[str], str], Callable[..., None]]

HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"


class Input(Protocol):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Input],
    options: dict[str, Any],
    rewrite: Callable[[fx.Graph], None],
    bind: Bind | None,
) -> FlatFn:
    """Compile a graph for tensors like `inputs`. `rewrite` sees it once Inductor has simplified it.

    With `bind`, Inductor hands over its C++ kernels unbuilt.
    """
    from torch._inductor import compile_fx
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # Real examples would take as much memory again as a replay has.
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        examples = list(map(_example, inputs))
    options = {**options, "post_grad_custom_post_pass": _as_pass(rewrite)}
    with contextlib.ExitStack() as stack:
        if bind is not None:
            for patch in (
                _binding_kernels(bind),
                _keeping_row_buffers_out_of_tiled_loops(),
                _keeping_writes_after_reads(),
                _trusting_cpu_flags(),
            ):
                stack.enter_context(patch)
        stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(mode)))
        # The graph already holds the casts that autocast chose.
        stack.enter_context(without_autocast())
        stack.enter_context(torch.no_grad())
        compiled: Any = compile_fx.compile_fx(graph, examples, config_patches=options, ignore_shape_env=True)
    return compiled  # type: ignore[no-any-return]


def _as_pass(rewrite: Callable[[fx.Graph], None]) -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            rewrite(graph)

        def uuid(self) -> str:
            return rewrite.__name__

    return Pass()


def _example(x: Input) -> torch.Tensor:
    if not x.offset:
        return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)
    size = x.offset + 1 + sum(length * stride for length, stride in zip(x.shape, x.strides, strict=True))
    return torch.empty(size, dtype=x.dtype, device=x.device).as_strided(x.shape, x.strides, x.offset).detach()


def _binding_kernels(bind: Bind) -> contextlib.AbstractContextManager[Any]:
    from torch._inductor.async_compile import AsyncCompile

    usual: Any = AsyncCompile.cpp_pybinding
    thread = threading.get_ident()

    def cpp_pybinding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return bind(*args, **kwargs) if threading.get_ident() == thread else usual(self, *args, **kwargs)

    return mock.patch.object(AsyncCompile, "cpp_pybinding", cpp_pybinding)


def _keeping_row_buffers_out_of_tiled_loops() -> contextlib.AbstractContextManager[Any]:
    """Stop a fusion of CPU loops that silently gives wrong numbers, in torch 2.13 at least.

    Inductor shrinks an intermediate to one row even where it then takes a vector of rows at a time, so
    all of them read the last (github.com/pytorch/pytorch/pull/185855). This keeps such loops apart.
    """
    from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode as Fused
    from torch._inductor.virtualized import V

    can_merge: Any = Fused.check_outer_fusion_loop_level_attr

    def can_merge_safely(node: Any, kernels: list[Any], depth: int, *args: Any, **kwargs: Any) -> bool:
        is_tiled = any(loop.steps != 1 for kernel in kernels for loop in kernel.loop_nest.loops[:depth])
        is_unsafe = is_tiled and V.local_buffer_context.local_buffers
        return not is_unsafe and can_merge(node, kernels, depth, *args, **kwargs)

    return mock.patch.object(Fused, "check_outer_fusion_loop_level_attr", can_merge_safely)


def _keeping_writes_after_reads() -> contextlib.AbstractContextManager[Any]:
    """Mend a fault of torch 2.11 that silently gives wrong numbers.

    When Inductor reshapes a CPU loop to fuse it, it forgets the loops that must first read what this one
    overwrites.
    """
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode
    from torch.utils._ordered_set import OrderedSet

    reshape: Any = SchedulerNode.recompute_size_and_body

    def reshape_in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        waits = OrderedSet(x for x in node.read_writes.reads if isinstance(x, WeakDep | StarDep))
        reshape(node, *args, **kwargs)
        if lost := waits - node.read_writes.reads:
            node.set_read_writes(node.read_writes.with_read(lost).rename(node.mutation_renames))

    return mock.patch.object(SchedulerNode, "recompute_size_and_body", reshape_in_order)


def cache_folder() -> Path:
    """`TORCHINDUCTOR_CACHE_DIR`, or Inductor's default, which is worked out here to spare its import."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default = Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default)).absolute()


class Command(NamedTuple):
    """How Inductor would call the C++ compiler."""

    compiler: str
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def cpp_command() -> Command:
    """For the vector instructions that `compile_graph` writes code for."""
    from torch._inductor import cpu_vec_isa

    with _trusting_cpu_flags():
        return _command(_cpp_compiler(), cpu_vec_isa.pick_vec_isa())


@functools.cache
def _command(compiler: str, instructions: Any) -> Command:
    from torch._inductor.cpp_builder import CppTorchDeviceOptions

    with warnings.catch_warnings():
        # Our kernels are loaded by ctypes, so they need no header of Python's.
        warnings.filterwarnings("ignore", "Can't find Python.h")
        options = CppTorchDeviceOptions(vec_isa=instructions, device_type="cpu", include_pytorch=False)
    linking = [x for x in options.get_cflags() if x.startswith(("shared", "undefined"))]
    compiling = [x for x in options.get_cflags() if x not in linking and x != "g1"]
    flags = [f"-D{x.strip()}" for x in options.get_definitions()] + [
        f"-I{x}" for x in options.get_include_dirs()
    ]
    flags += shlex.split(" ".join([*(f"-{x}" for x in compiling), *options.get_passthrough_args()]))
    link_flags = shlex.split(" ".join(f"-{x}" for x in linking + options.get_ldflags()))
    link_flags += [f"-L{x}" for x in options.get_libraries_dirs()] + [
        f"-l{x}" for x in options.get_libraries()
    ]
    return Command(compiler, tuple(flags), tuple(link_flags))


def _cpp_compiler() -> str:
    from torch._inductor import config, cpp_builder, exc

    try:
        return cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError):
        names = [config.cpp.cxx] if isinstance(config.cpp.cxx, str) else filter(None, config.cpp.cxx)
        raise InputError(
            f"jit needs a C++ compiler and could not run {' or '.join(names)}. Install g++, point CXX at a "
            "compiler such as clang++, or run without compiling (--no-jit, or frl.disable_jit() in Python)"
        ) from None


@contextlib.contextmanager
def _trusting_cpu_flags() -> Iterator[None]:
    from torch._inductor import cpu_vec_isa

    with mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", _vector_instructions(_cpp_compiler()).copy):
        yield


@functools.cache
def _vector_instructions(compiler: str) -> list[Any]:
    """The sets of vector instructions that this CPU has and the compiler knows.

    Inductor itself builds a program for each set and loads it in a new Python process, which takes seconds.
    """
    from torch._inductor import cpu_vec_isa

    def check_build(self: Any, code: str) -> bool:
        command = [compiler, *self.build_arch_flags().split(), "-E", "-x", "c++", "-"]
        return subprocess.run(command, input=b"", capture_output=True).returncode == 0

    def trusting(usual: Any) -> Any:
        # Inductor remembers its answers by class, and its own should stay its own.
        twin = copy.copy(usual)
        twin.__class__ = type(type(usual).__name__, (type(usual),), {"check_build": check_build})
        return twin

    twins = list(map(trusting, cpu_vec_isa.supported_vec_isa_list))
    with mock.patch.object(cpu_vec_isa, "supported_vec_isa_list", twins):
        return cpu_vec_isa.valid_vec_isa_list.__wrapped__()  # type: ignore[no-any-return, unused-ignore]


def lower(op: Any, lowering: Callable[..., Any]) -> None:
    """Have Inductor turn one of our operators into code by `lowering`, such as those below."""
    from torch._inductor.lowering import register_lowering

    register_lowering(op, type_promotion_kind=None)(lowering)


def as_call(name: str, kernel: Callable[..., Any], *, contiguous: bool = False) -> Callable[..., Any]:
    """The code calls `kernel(*tensors, out=contiguous_buffer)`. With `contiguous`, so are the tensors.

    If the operator has other arguments, the kernel gets them as `numbers`.
    """
    from torch._inductor import ir, select_algorithm, utils
    from torch._inductor.virtualized import V

    choice = select_algorithm.ExternKernelChoice(kernel, name=name)

    def lowering(*args: Any) -> Any:
        inputs = [select_algorithm.realize_inputs(x) for x in args if isinstance(x, ir.IRNode)]
        if contiguous:
            inputs = [ir.ExternKernel.require_contiguous(x) for x in inputs]
        result = V.graph.current_node.meta["val"]
        layout = ir.FixedLayout(result.device, result.dtype, utils.convert_shape_to_inductor(result.shape))
        numbers = tuple(x for x in args if not isinstance(x, ir.IRNode))
        return choice.bind(inputs, layout, **({"numbers": numbers} if numbers else {})).output_node()

    return lowering


def as_stored(x: Any) -> Any:
    """The identity, whose argument is written to a buffer."""
    from torch._inductor import lowering

    x.realize()
    return lowering.clone(x)  # type: ignore[no-untyped-call, unused-ignore]


def as_cipher(encrypt: Callable[[Any, Any, Any], tuple[Any, Any]]) -> Callable[..., Any]:
    """One kernel for `(key, start, count)`, from `encrypt(first, second, counter)` on int64 values."""
    import sympy
    from torch._inductor import ir
    from torch._inductor.virtualized import ops

    class Word:
        """Inductor's own values do not mix with Python's integers."""

        def __init__(self, value: Any) -> None:
            self.value = ops.constant(value, torch.int64) if isinstance(value, int) else value

        def apply(self, name: str, other: Any) -> "Word":
            return Word(
                getattr(ops, name)(self.value, (other if isinstance(other, Word) else Word(other)).value)
            )

        __add__ = functools.partialmethod(apply, "add")
        __and__ = functools.partialmethod(apply, "bitwise_and")
        __or__ = functools.partialmethod(apply, "bitwise_or")
        __xor__ = functools.partialmethod(apply, "bitwise_xor")
        __lshift__ = functools.partialmethod(apply, "bitwise_left_shift")
        __rshift__ = functools.partialmethod(apply, "bitwise_right_shift")

    def lowering(key: Any, start: Any, count: int) -> Any:
        load_key, load_start = key.make_loader(), start.make_loader()

        def element(index: Any) -> Any:
            *batch, half, position = index
            first, second = (Word(load_key([*batch, sympy.Integer(i)])) for i in range(2))
            x, y = encrypt(
                first, second, Word(ops.add(load_start(batch), ops.index_expr(position, torch.int64)))
            )
            is_first = ops.eq(ops.index_expr(half, torch.int64), ops.constant(0, torch.int64))
            return ops.where(is_first, x.value, y.value)

        ranges = [*key.get_size(), sympy.Integer(count)]
        result = ir.Pointwise.create(
            device=key.get_device(), dtype=torch.int64, inner_fn=element, ranges=ranges
        )
        # Otherwise each reader would hold the whole cipher again.
        result.realize()
        return result

    return lowering
