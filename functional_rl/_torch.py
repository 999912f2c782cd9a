"""Every private or experimental torch API that the library uses. Each has a test."""

import contextlib
import contextvars
import functools
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from functional_rl.errors import InputError

FlatFn = Callable[..., Sequence[Tensor]]
# Takes the argument types and the source of a C++ kernel, and returns what calls it.
Bind = Callable[[Sequence[str], str], Callable[..., None]]

INDUCTOR_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
# The attributes that torch itself puts on every module.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
GENERATOR_ADVICE = (
    "it draws from torch's global generator. Only dropout layers, torch.rand and torch.randn follow the key; "
    "set the dropout between recurrent layers to 0"
)
# `(shape, strides, dtype)`, as plain tuples, to a new CPU tensor. It takes a quarter of `torch.empty`'s time.
empty_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined, unused-ignore]


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The functions that run before and after the module's own `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def trace(fn: FlatFn, examples: Sequence[Tensor]) -> fx.GraphModule:
    """Record `fn` as ATen operators, without computing. Tensors it closes over become attributes."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    advice = "jit cannot read a tensor's values in Python (if, .item(), a boolean mask); use torch.where"
    # Fresh tensors, because the tracer would merge two examples that are the same object.
    blanks = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in examples]
    try:
        module: fx.GraphModule = make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*blanks)
    except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode) as error:
        raise InputError(advice) from error
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.target is torch.ops.aten._local_scalar_dense.default or (
            isinstance(value, Tensor) and not all(isinstance(size, int) for size in value.shape)
        ):
            raise InputError(advice)
    module.graph.set_codegen(fx.graph.CodeGen())
    return module


def inductor(
    module: fx.GraphModule, examples: Sequence[Tensor], options: dict[str, Any], bind: Bind | None = None
) -> FlatFn:
    """Compile a traced graph, through Inductor's disk cache, which is keyed on the graph itself.

    With `bind`, Inductor hands its C++ kernels over instead of building them.
    """
    from torch._inductor import standalone_compile

    _keep_row_buffers_out_of_tiled_loops()
    token = _kernel_binder().set(bind)
    try:
        with torch.no_grad():
            return standalone_compile(  # type: ignore[no-any-return, unused-ignore]
                module,
                list(examples),
                dynamic_shapes="from_example_inputs",
                options={"config_patches": options},
            )
    finally:
        _kernel_binder().reset(token)


@functools.cache
def _kernel_binder() -> contextvars.ContextVar[Bind | None]:
    """Who builds Inductor's C++ kernels in this thread. Unless set, Inductor does, as for `torch.compile`."""
    from torch._inductor.async_compile import AsyncCompile

    binder: contextvars.ContextVar[Bind | None] = contextvars.ContextVar("kernel_binder", default=None)
    usual: Any = AsyncCompile.cpp_pybinding

    def cpp_pybinding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (binder.get() or functools.partial(usual, self))(*args, **kwargs)

    AsyncCompile.cpp_pybinding = cpp_pybinding  # type: ignore[method-assign, unused-ignore]
    return binder


@functools.cache
def _keep_row_buffers_out_of_tiled_loops() -> None:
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

    Fused.check_outer_fusion_loop_level_attr = can_merge_safely  # type: ignore[method-assign, assignment, unused-ignore]


def require_cpp_compiler() -> None:
    """Name the missing compiler before Inductor fails deep inside a build."""
    from torch._inductor import config, cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        wanted = " or ".join(name for name in config.cpp.cxx if name)
        raise InputError(
            f"jit needs a C++ compiler and could not run {wanted}. Install g++ or clang++, point CXX "
            "at one, or run without compiling (--no-jit, or frl.disable_jit() in Python)"
        ) from None


def trust_cpu_flags() -> None:
    """Pick Inductor's vector instructions by asking the compiler whether it knows the CPU's.

    Inductor itself builds a program for each set and loads it in a new Python process, which takes
    seconds at every start. It keeps the answer for the rest of the process.
    """
    # codecache is imported here, so that a thread that builds a kernel does not race the tracer's imports.
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa  # noqa: F401

    def compiler_knows(isa: Any, code: str) -> bool:
        command = [cpp_builder.get_cpp_compiler(), *isa.build_arch_flags().split(), "-E", "-x", "c++", "-"]
        return subprocess.run(command, input=b"", capture_output=True).returncode == 0

    with mock.patch.object(cpu_vec_isa.VecISA, "check_build", compiler_knows):
        cpu_vec_isa.pick_vec_isa()


def vector_bits() -> int:
    """The width of the vectors that Inductor writes CPU code for."""
    from torch._inductor import cpu_vec_isa

    return int(cpu_vec_isa.pick_vec_isa().bit_width())


def load_cpp(source: str, argument_types: Sequence[str]) -> Callable[..., None]:
    """Build C++ that defines `kernel`, and bind it so that tensors arrive as data pointers."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    class WithoutHeader(CppPythonBindingsCodeCache):
        @classmethod
        def _get_uncompiled_header(cls, device: str) -> None:
            return None

    # Inductor's header takes seconds to precompile, which other code need not wait for.
    cache = CppPythonBindingsCodeCache if INDUCTOR_HEADER in source else WithoutHeader
    kernel: Callable[..., None] = cache.load_pybinding(list(argument_types), source)
    return kernel


def lower_to_kernel(op: Any, name: str, kernel: Callable[..., Any], *, contiguous: bool = False) -> None:
    """Have Inductor's generated code run `op` as `kernel(*tensors, out=contiguous_buffer)`.

    With `contiguous`, so are the tensors.
    """
    from torch._inductor import ir, lowering, select_algorithm, utils
    from torch._inductor.virtualized import V

    choice = select_algorithm.ExternKernelChoice(kernel, name=name)

    def lower(*args: Any) -> Any:
        inputs = [select_algorithm.realize_inputs(x) for x in args if isinstance(x, ir.IRNode)]
        if contiguous:
            inputs = [ir.ExternKernel.require_contiguous(x) for x in inputs]
        result = V.graph.current_node.meta["val"]
        layout = ir.FixedLayout(result.device, result.dtype, utils.convert_shape_to_inductor(result.shape))
        return choice.bind(inputs, layout).output_node()

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def lower_to_stored(op: Any) -> None:
    """Have Inductor run the identity `op` by writing its argument to a buffer."""
    from torch._inductor import lowering

    def lower(x: Any) -> Any:
        x.realize()
        return lowering.clone(x)  # type: ignore[no-untyped-call, unused-ignore]

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """The arguments that a traced operator writes to."""
    arguments = node.target._schema.arguments if hasattr(node.target, "_schema") else []
    given = dict(zip([a.name for a in arguments], node.args, strict=False), **node.kwargs)
    written: list[fx.Node] = []
    fx.map_arg(
        [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write], written.append
    )
    return written


def inside_transform() -> bool:
    """Whether vmap, grad or a trace is running, so that tensors may stand in for others."""
    return torch._C._are_functorch_transforms_active() or (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def write_count(tensor: Tensor) -> int:
    """A number that grows with every in-place write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def draws_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of an ATen operator draws from a generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Attention, recurrent and RReLU operators carry the tag even with their noise switched off.
    given = {a.name: a.default_value for a in op._schema.arguments}
    given.update(zip(list(given), args, strict=False), **kwargs)
    return not any(given.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))


class _RefusingGenerators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draws_numbers(func, args, kwargs or {}):
            raise InputError(f"{func}: {GENERATOR_ADVICE}")
        return func(*args, **kwargs or {})


def refusing_generators() -> contextlib.AbstractContextManager[Any]:
    """Raise, inside the block, at any operator that would draw from a generator."""
    return _RefusingGenerators()  # type: ignore[no-untyped-call, unused-ignore]


class _AllowingOnlyViews(TorchDispatchMode):
    def __init__(self, error: type[Exception]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.error = error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(func, "is_view", False):
            raise self.error(f"it calls {func}")
        with self:
            # `contiguous` and `reshape` count as views, but may copy.
            parts = func.decompose(*args, **kwargs or {})
        return func(*args, **kwargs or {}) if parts is NotImplemented else parts


def allowing_only_views(error: type[Exception]) -> contextlib.AbstractContextManager[Any]:
    """Raise `error`, inside the block, at any operator that would read or write a tensor's values."""
    return _AllowingOnlyViews(error)


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its destination, in few GPU launches."""
    if destinations:
        torch._foreach_copy_(destinations, sources)


@contextlib.contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Make vmap raise where it would otherwise loop over members."""
    previous = torch._C._functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined, unused-ignore]
    torch._C._functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined, unused-ignore]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(previous)  # type: ignore[attr-defined, unused-ignore]


def drop_dtype_checks(module: fx.GraphModule) -> None:
    """Remove the check that `torch.export` puts before each cast, and all that the outputs do not need."""
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=check):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def graph_assert(condition: Any, message: str) -> None:
    """An `assert` that an fx graph records."""
    torch._assert(condition, message)  # type: ignore[no-untyped-call, unused-ignore]
