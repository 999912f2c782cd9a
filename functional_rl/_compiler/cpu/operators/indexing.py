"""Operators that read or write at indices which a tensor holds. Every such index is checked."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.cpu.building import Builder, form
from functional_rl._compiler.cpu.expressions import HALVES, Expression, Index, checked, load, where
from functional_rl._compiler.cpu.operators.pointwise import element
from functional_rl._compiler.cpu.operators.tables import Operand, decomposition, primitive
from functional_rl._compiler.cpu.statements import View

T = TypeVar("T")
Place = Callable[[list[Index]], list[Index]]
_COMBINERS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _picked(x: View, indices: list[Index]) -> Expression:
    # Unlike `x.at`, this keeps the check of an index that makes no difference to the address.
    is_idle = [not stride and bool(index.looked_up) for index, stride in zip(indices, x.strides, strict=True)]
    idle = {
        variable: 0 for index, flag in zip(indices, is_idle, strict=True) if flag for variable in index.terms
    }
    address = Index.total(indices, x.strides, x.offset)
    value = load(x.buffer, address)
    for variable in idle:
        value = where(variable >= 0, value, value)
    return value


def _with_an_axis(x: T) -> T:
    """Along an axis, torch indexes a single number as a vector of one."""
    return dataclasses.replace(x, shape=(1,), strides=(1,)) if isinstance(x, View) and not x.shape else x


def _like(x: View, like: Form) -> View:
    return x if like.shape else dataclasses.replace(x, shape=(), strides=())


def _advanced(x: View, indices: Sequence[View | None]) -> tuple[list[int], Place]:
    """The shape of `x[indices]`, and where in `x` each of its elements is."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    others = [axis for axis in range(len(x.shape)) if axis not in given]
    common = np.broadcast_shapes(*(index.shape for index in given.values()))
    # The indices' own axes take their place if they are neighbours, and come first otherwise.
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape = [x.shape[axis] for axis in others]
    shape[first:first] = common

    def place(at: list[Index]) -> list[Index]:
        own, rest = at[first : first + len(common)], iter(at[:first] + at[first + len(common) :])
        return [
            checked(given[axis].at(own), size, from_end=True) if axis in given else next(rest)
            for axis, size in enumerate(x.shape)
        ]

    return shape, place


def _along(x: View, axis: int, index: View, *, whole_rows: bool, from_end: bool = False) -> Place:
    """With `whole_rows`, the index is a vector. Otherwise it has an entry for each element."""
    axis %= len(x.shape)

    def place(at: list[Index]) -> list[Index]:
        looked_up = checked(index.at([at[axis]] if whole_rows else at), x.shape[axis], from_end=from_end)
        return [*at[:axis], looked_up, *at[axis + 1 :]]

    return place


def _are_places(*indices: View | None) -> bool:
    return all(x is None or x.dtype in (torch.int64, torch.int32) for x in indices)


def _fits(x: View, source: object, shape: Sequence[int], fits: Callable[[int, int], bool]) -> bool:
    """The shapes of large tensors come unchecked. What does not fit is left to torch, which says why."""
    if not isinstance(source, View):
        return True
    sizes = (1,) * (len(shape) - len(source.shape)) + source.shape
    return source.dtype == x.dtype and len(sizes) == len(shape) and all(map(fits, sizes, shape))


def _summing(builder: Builder, x: View, combine: str | None) -> View:
    """Torch adds half precision up in float32."""
    return builder.copy(x, form(x.shape, torch.float32)) if combine and x.dtype in HALVES else x


@primitive("index", "_unsafe_index")
def _index(builder: Builder, like: Form, x: View, indices: Sequence[View | None]) -> object:
    if not _are_places(*indices):
        return NotImplemented
    _, place = _advanced(x, indices)
    return builder.map(like, lambda at: _picked(x, place(at)))


@primitive("index_select")
def _index_select(builder: Builder, like: Form, x: View, axis: int, index: View) -> object:
    if not _are_places(index) or len(index.shape) > 1:
        return NotImplemented
    x = _with_an_axis(x)
    place = _along(x, axis, index, whole_rows=True)
    return builder.map(like, lambda at: _picked(x, place(at or [Index()])))


def _is_within(x: View, axis: int, index: View) -> bool:
    """Whether an index with an entry for each element stays inside `x` along the other axes."""
    sizes = [size if i != axis % len(x.shape) else math.inf for i, size in enumerate(x.shape)]
    return _are_places(index) and len(index.shape) == len(sizes) and all(map(operator.le, index.shape, sizes))


@primitive("gather")
def _gather(
    builder: Builder, like: Form, x: View, axis: int, index: View, sparse_grad: bool = False
) -> object:
    x, index = _with_an_axis(x), _with_an_axis(index)
    if not _is_within(x, axis, index):
        return NotImplemented
    place = _along(x, axis, index, whole_rows=False)
    return builder.map(like, lambda at: _picked(x, place(at or [Index()])))


@primitive("index_put")
def _index_put(
    builder: Builder,
    like: Form,
    x: View,
    indices: Sequence[View | None],
    values: View,
    accumulate: bool = False,
) -> object:
    if not _are_places(*indices):
        return NotImplemented
    shape, place = _advanced(x, indices)
    while len(values.shape) > len(shape) and values.shape[0] == 1:
        values = values.permuted(*range(1, len(values.shape)))
    if not _fits(x, values, shape, lambda own, size: own in (1, size)):
        return NotImplemented
    return builder.scattered(x, shape, place, values.at, _joining("add", x) if accumulate else None)


@decomposition("index_put")
def _put_under_mask(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> object:
    """`x[mask] = value`, where the value is the same for all that the mask picks."""
    *skipped, mask = indices
    if mask is None or mask.dtype not in (torch.bool, torch.uint8) or values.dtype != x.dtype:
        return NotImplemented
    if mask.shape != x.shape[len(skipped) : len(skipped) + mask.ndim]:
        return NotImplemented
    rest = x.ndim - len(skipped) - mask.ndim
    if (
        any(index is not None for index in skipped)
        or values.numel() != values.shape[values.ndim - rest :].numel()
    ):
        return NotImplemented
    values = values.reshape(values.shape[max(0, values.ndim - rest) :])
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x)


def _joining(combine: str, x: View) -> str:
    return (
        {"add": "or", "max": "or", "mul": "and", "min": "and"}[combine] if x.dtype == torch.bool else combine
    )


@primitive("scatter")
def _scatter(
    builder: Builder, like: Form, x: View, axis: int, index: View, source: Any, reduce: str | None = None
) -> object:
    x, index, source = map(_with_an_axis, (x, index, source))
    if not _is_within(x, axis, index) or not _fits(x, source, index.shape, operator.ge):
        return NotImplemented
    place, combine = _along(x, axis, index, whole_rows=False), reduce and _joining(_COMBINERS[reduce], x)
    start = _summing(builder, x, combine)
    return _like(
        builder.scattered(start, index.shape, place, lambda at: element(source, at, x.dtype), combine), like
    )


@primitive("scatter_add")
def _scatter_add(builder: Builder, like: Form, *args: Any) -> object:
    return _scatter(builder, like, *args, reduce="add")  # type: ignore[misc]


@primitive("scatter_reduce")
def _scatter_reduce(builder: Builder, like: Form, *args: Any, include_self: bool = True) -> object:
    return _scatter(builder, like, *args) if include_self and args[-1] in _COMBINERS else NotImplemented


def _rows_written(
    builder: Builder,
    like: Form,
    x: View,
    axis: int,
    index: View,
    source: Operand,
    combine: str | None = None,
    scale: float = 1,
    *,
    from_end: bool = False,
) -> object:
    """A source that is one number fills the rows."""
    x = _with_an_axis(x)
    shape, is_fill = list(x.shape), not getattr(source, "shape", ())
    shape[axis] = index.size
    if (
        not _are_places(index)
        or len(index.shape) > 1
        or not (is_fill or _fits(x, source, shape, operator.eq))
    ):
        return NotImplemented
    place = _along(x, axis, index, whole_rows=True, from_end=from_end)

    def value(at: list[Index]) -> Any:
        own = element(source, at, x.dtype)
        return own if scale == 1 else own * scale

    return _like(builder.scattered(_summing(builder, x, combine), shape, place, value, combine), like)


@primitive("index_copy")
def _index_copy(builder: Builder, like: Form, x: View, axis: int, index: View, source: View) -> object:
    return _rows_written(builder, like, x, axis, index, source)


@primitive("index_add")
def _index_add(
    builder: Builder, like: Form, x: View, axis: int, index: View, source: View, alpha: float = 1
) -> object:
    return _rows_written(builder, like, x, axis, index, source, _joining("add", x), alpha)


@primitive("index_fill")
def _index_fill(builder: Builder, like: Form, x: View, axis: int, index: View, value: Operand) -> object:
    return _rows_written(builder, like, x, axis, index, value, from_end=True)


@decomposition("embedding")
def _embedding(table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])


@decomposition("embedding_dense_backward", widen=True)
def _embedding_backward(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> object:
    if by_frequency:
        return NotImplemented
    kept = gradient.masked_fill((indices == padding).unsqueeze(-1), 0).reshape(
        indices.numel(), gradient.shape[-1]
    )
    return gradient.new_zeros(rows, gradient.shape[-1]).index_add(0, indices.reshape(-1), kept)
