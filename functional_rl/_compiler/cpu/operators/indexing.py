"""Operators that read or write at indices which a tensor holds. Every such index is checked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl._compiler.cpu.building import Builder
from functional_rl._compiler.cpu.expressions import Expression, Index, checked, load, where
from functional_rl._compiler.cpu.operators.pointwise import element
from functional_rl._compiler.cpu.operators.tables import decomposition, primitive
from functional_rl._compiler.cpu.statements import View
from functional_rl._tracer.shapes import Form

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


def _with_an_axis(x: Any) -> Any:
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


@primitive("index", "_unsafe_index")
def _index(builder: Builder, like: Form, x: View, indices: Sequence[View | None]) -> View:
    _, place = _advanced(x, indices)
    return builder.map(like, lambda at: _picked(x, place(at)))


@primitive("index_select")
def _index_select(builder: Builder, like: Form, x: View, axis: int, index: View) -> View:
    x = _with_an_axis(x)
    place = _along(x, axis, index, whole_rows=True)
    return builder.map(like, lambda at: _picked(x, place(at or [Index()])))


@primitive("gather")
def _gather(builder: Builder, like: Form, x: View, axis: int, index: View, sparse_grad: bool = False) -> View:
    x = _with_an_axis(x)
    place = _along(x, axis, index, whole_rows=False)
    return builder.map(like, lambda at: _picked(x, place(at or [Index()])))


@primitive("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    builder: Builder,
    like: Form,
    x: View,
    indices: Sequence[Any],
    values: View,
    accumulate: bool = False,
    *_: Any,
) -> Any:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return NotImplemented
    shape, place = _advanced(x, indices)
    values = values.permuted(*range(max(0, len(values.shape) - len(shape)), len(values.shape)))
    return builder.scattered(x, shape, place, values.at, _joining("add", x) if accumulate else None)


@decomposition("index_put", "_index_put_impl")
def _put_under_mask(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    """`x[mask] = value`, where the value is the same for all that the mask picks."""
    *skipped, mask = indices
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
) -> View:
    x, index, source = map(_with_an_axis, (x, index, source))
    place, combine = _along(x, axis, index, whole_rows=False), reduce and _joining(_COMBINERS[reduce], x)
    return _like(
        builder.scattered(x, index.shape, place, lambda at: element(source, at, x.dtype), combine), like
    )


@primitive("scatter_add")
def _scatter_add(builder: Builder, like: Form, *args: Any) -> View:
    return _scatter(builder, like, *args, reduce="add")  # type: ignore[misc]


@primitive("scatter_reduce")
def _scatter_reduce(builder: Builder, like: Form, *args: Any, include_self: bool = True) -> Any:
    return _scatter(builder, like, *args) if include_self and args[-1] in _COMBINERS else NotImplemented


def _rows_written(
    builder: Builder, like: Form, x: View, axis: int, index: View, value: Any, **options: Any
) -> View:
    x = _with_an_axis(x)
    shape = list(x.shape)
    shape[axis] = index.size
    place = _along(x, axis, index, whole_rows=True, from_end=options.get("from_end", False))
    return _like(builder.scattered(x, shape, place, value, options.get("combine")), like)


@primitive("index_copy")
def _index_copy(builder: Builder, like: Form, x: View, axis: int, index: View, source: View) -> View:
    return _rows_written(builder, like, x, axis, index, source.at)


@primitive("index_add")
def _index_add(
    builder: Builder, like: Form, x: View, axis: int, index: View, source: View, alpha: Any = 1
) -> View:
    value = source.at if alpha == 1 else lambda at: source.at(at) * alpha
    return _rows_written(builder, like, x, axis, index, value, combine=_joining("add", x))


@primitive("index_fill")
def _index_fill(builder: Builder, like: Form, x: View, axis: int, index: View, value: Any) -> View:
    return _rows_written(builder, like, x, axis, index, lambda at: element(value, at, x.dtype), from_end=True)


@decomposition("embedding")
def _embedding(table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])


@decomposition("embedding_dense_backward", widen=True)
def _embedding_backward(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    if by_frequency:
        return NotImplemented
    kept = gradient.masked_fill((indices == padding).unsqueeze(-1), 0).reshape(
        indices.numel(), gradient.shape[-1]
    )
    return gradient.new_zeros(rows, gradient.shape[-1]).index_add(0, indices.reshape(-1), kept)
