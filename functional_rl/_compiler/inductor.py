"""Every private API of Inductor, torch's compiler, that the library uses. Each has a test.

Only code for a GPU comes from Inductor. It is imported on first use, because that takes seconds.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from unittest import mock

import torch
from torch import fx

from functional_rl._base.torch_internals import FlatFn, without_autocast
from functional_rl._base.tracer.shapes import Operator

# Each lets the scheduler reorder a loop in order to fuse it. It then stores `x.T` over `x` in one kernel.
# Older releases of torch lack some.
_LOOP_REWRITES = (
    "loop_ordering_after_fusion",
    "loop_reindexing_after_fusion",
    "loop_index_inversion_in_fusion",
)


class Input(Protocol):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def compile_graph(
    graph: fx.GraphModule,
    inputs: Sequence[Input],
    options: dict[str, object],
    rewrite: Callable[[fx.Graph], None],
) -> FlatFn:
    """Compile a graph for tensors like `inputs`. `rewrite` sees it once Inductor has simplified it."""
    from torch._inductor import compile_fx, config
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # Real examples would take as much memory again as a replay has.
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        examples = list(map(_example, inputs))
    options = {**options, "post_grad_custom_post_pass": _as_pass(rewrite)}
    options |= {name: False for name in _LOOP_REWRITES if hasattr(config, name)}
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        _accepting_sizes_as_constants(),
        # The graph already holds the casts that autocast chose.
        without_autocast(),
        torch.no_grad(),
    ):
        compiled: Any = compile_fx.compile_fx(graph, examples, config_patches=options, ignore_shape_env=True)
    return compiled  # type: ignore[no-any-return]


def _accepting_sizes_as_constants() -> contextlib.AbstractContextManager[object]:
    """A variance, as in a layer norm, divides by a SymPy number, which only index propagation converts."""
    import sympy
    from torch._inductor.loop_body import CaptureIndexing

    def constant(handler: Any, value: object, dtype: torch.dtype) -> object:
        if isinstance(value, sympy.Number):
            value = float(value) if dtype.is_floating_point else int(value)
        return handler._inner.constant(value, dtype)

    return mock.patch.object(CaptureIndexing, "constant", constant)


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


def lower(op: Operator, lowering: Callable[..., object]) -> None:
    """Have Inductor turn one of our operators into code by `lowering`, such as those below."""
    from torch._inductor.lowering import register_lowering

    register_lowering(op, type_promotion_kind=None)(lowering)


def as_buffer(x: Any) -> object:
    """A copy that has memory of its own. A plain clone is only a formula, which each reader evaluates."""
    from torch._inductor import lowering

    copy = lowering.clone(x)  # type: ignore[no-untyped-call, unused-ignore]
    copy.realize()
    return copy


def as_rounding(x: Any) -> object:
    """Round to the half-precision dtype that `x` has. Inside a kernel, Inductor keeps it in float32."""
    from torch._inductor import ir
    from torch._inductor.virtualized import ops

    load, dtype = x.make_loader(), x.get_dtype()

    def element(index: Sequence[object]) -> object:
        return ops.to_dtype(ops.to_dtype(load(index), dtype, use_compute_types=False), dtype)

    return ir.Pointwise.create(device=x.get_device(), dtype=dtype, inner_fn=element, ranges=x.get_size())


def as_cipher(encrypt: Callable[..., tuple[Any, Any]]) -> Callable[..., object]:
    """One kernel for `(key, start, count)`, from `encrypt(first, second, counter)` on int64 values."""
    import sympy
    from torch._inductor import ir
    from torch._inductor.virtualized import ops

    class Word:
        """Inductor's own values do not mix with Python's integers."""

        def __init__(self, value: object) -> None:
            self.value = ops.constant(value, torch.int64) if isinstance(value, int) else value

        def apply(self, name: str, other: object) -> "Word":
            return Word(
                getattr(ops, name)(self.value, (other if isinstance(other, Word) else Word(other)).value)
            )

        __add__ = functools.partialmethod(apply, "add")
        __and__ = functools.partialmethod(apply, "bitwise_and")
        __or__ = functools.partialmethod(apply, "bitwise_or")
        __xor__ = functools.partialmethod(apply, "bitwise_xor")
        __lshift__ = functools.partialmethod(apply, "bitwise_left_shift")
        __rshift__ = functools.partialmethod(apply, "bitwise_right_shift")

    def lowering(key: Any, start: Any, count: int) -> object:
        load_key, load_start = key.make_loader(), start.make_loader()

        def element(index: Sequence[object]) -> object:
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
