"""Operators that make tensors, or move their elements to places that are known beforehand."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.cpu.building import Builder
from functional_rl._compiler.cpu.expressions import Index, cast, position
from functional_rl._compiler.cpu.operators.pointwise import element
from functional_rl._compiler.cpu.operators.tables import Operand, decomposition, primitive
from functional_rl._compiler.cpu.statements import View


@primitive("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(builder: Builder, like: Form, *_: object, **__: object) -> View:
    return builder.empty(like)


@primitive("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(builder: Builder, like: Form, *args: Operand, **_: object) -> View:
    return builder.map(like, lambda indices: element(args[-1], indices, like.dtype))


@primitive("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
def _zeros(builder: Builder, like: Form, *_: object, **__: object) -> View:
    return _full(builder, like, 0)


@primitive("ones", "ones_like", "new_ones")
def _ones(builder: Builder, like: Form, *_: object, **__: object) -> View:
    return _full(builder, like, 1)


@primitive("arange")
def _arange(builder: Builder, like: Form, *bounds: float, **_: object) -> object:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]  # type: ignore[assignment]
    if isinstance(start, int) and isinstance(step, int):
        return builder.map(like, lambda i: position(Index.total(i, [step], start)))
    if not like.dtype.is_floating_point:
        return NotImplemented
    return builder.map(like, lambda i: cast(position(i[0]), torch.float64) * step + start)


@primitive("clone", "_to_copy")
def _clone(builder: Builder, like: Form, x: Operand, **_: object) -> View:
    # Torch hands a tensor that stands for one of Python's numbers over as that number.
    return builder.copy(x, like) if isinstance(x, View) else _full(builder, like, x)


@primitive("copy")
def _copy(builder: Builder, like: Form, _: View, source: Operand, non_blocking: bool = False) -> View:
    if not isinstance(source, View):
        return _full(builder, like, source)
    extra = max(0, len(source.shape) - len(like.shape))
    return builder.copy(source.permuted(*range(extra, len(source.shape))), like)


@primitive("flip")
def _flip(builder: Builder, like: Form, x: View, axes: Sequence[int]) -> View:
    strides, offset = list(x.strides), x.offset
    for axis in axes if x.shape else ():
        offset += (x.shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return builder.map(like, dataclasses.replace(x, strides=tuple(strides), offset=offset).at)


@decomposition("cat")
def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = torch.promote_types(dtype, x.dtype)
    # Torch lets an empty vector stand beside tensors of any shape.
    pieces = [x for x in tensors if x.shape != (0,)]
    if not pieces:
        return tensors[0]
    shape, sizes = list(pieces[0].shape), [x.shape[axis] for x in pieces]
    shape[axis] = sum(sizes)
    joined = pieces[0].new_empty(shape, dtype=dtype)
    for part, x in zip(joined.split(sizes, axis), pieces, strict=True):
        part.copy_(x)
    return joined


@decomposition("stack")
def _stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _cat([x.unsqueeze(axis) for x in tensors], axis)


@decomposition("roll")
def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not x.numel():
        return x
    if not axes:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        moved = shift % x.shape[axis]
        x = _cat(x.split([x.shape[axis] - moved, moved], axis)[::-1], axis)
    return x


@decomposition("repeat")
def _repeat(x: Tensor, times: Sequence[int]) -> Tensor:
    sizes = [1] * (len(times) - x.ndim) + list(x.shape)
    spread = x.reshape([n for size in sizes for n in (1, size)])
    spread = spread.expand([n for pair in zip(times, sizes, strict=True) for n in pair])
    return spread.reshape([count * size for count, size in zip(times, sizes, strict=True)])


@decomposition("constant_pad_nd")
def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> object:
    shape = list(x.shape)
    sides = list(zip(range(x.ndim - 1, -1, -1), pads[::2], pads[1::2], strict=False))
    for axis, before, after in sides:
        shape[axis] += before + after
        if (kept := x.shape[axis] + min(before, 0) + min(after, 0)) < 0:
            return NotImplemented
        x = x.narrow(axis, max(-before, 0), kept)
    inside = padded = x.new_full(shape, value)
    for axis, before, _ in sides:
        inside = inside.narrow(axis, max(before, 0), x.shape[axis])
    inside.copy_(x)
    return padded


def _define_writes(view: str) -> None:
    """The operators that put a tensor into a view of another, or of zeros."""

    @decomposition(f"{view}_scatter")
    def scatter(x: Tensor, source: Tensor, *where: object) -> Tensor:
        copy = x.clone()
        getattr(torch.ops.aten, view)(copy, *where).copy_(source)
        return copy

    @decomposition(f"{view}_backward")
    def backward(gradient: Tensor, shape: Sequence[int], *where: object) -> Tensor:
        return scatter(gradient.new_zeros(shape), gradient, *where)


for _view in ("select", "slice", "diagonal"):
    _define_writes(_view)


def _diagonals(x: Tensor) -> Tensor:
    """Which diagonal each element of a matrix is on."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


@decomposition("tril")
def _lower_triangle(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_diagonals(x) > diagonal, 0)


@decomposition("triu")
def _upper_triangle(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_diagonals(x) < diagonal, 0)


@decomposition("eye")
def _eye(rows: int, columns: int | None = None, **_: object) -> Tensor:
    return _diagonals(torch.empty(rows, rows if columns is None else columns, device="cpu")) == 0
