"""Operators that go along an axis: sums and extremes, running sums, and sorts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl._base.recurrence import sum_backwards
from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.cpu.building import Builder, blank, form
from functional_rl._compiler.cpu.expressions import constant, working
from functional_rl._compiler.cpu.operators.tables import DECOMPOSITIONS, PRIMITIVES, decomposition, primitive
from functional_rl._compiler.cpu.statements import Call, View

Axes = Sequence[int] | int | None

# `(keys [..., n], descending)` to the order of a stable sort, in which NaN is the largest.
torch.library.define("functional_rl::order", "(Tensor keys, bool descending) -> Tensor")
torch.library.register_fake(
    "functional_rl::order", lambda keys, _: keys.new_empty(keys.shape, dtype=torch.int64)
)


def listed(axes: Axes, rank: int) -> list[int]:
    """No axes stand for all of them."""
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return [axis % rank for axis in axes] if rank else []


def _reduce(
    combine: str, builder: Builder, like: Form, x: View, axes: Axes = None, keep: bool = False, **_: object
) -> View:
    is_test = combine in ("and", "or")
    axes = [] if is_test and axes == [] else listed(axes, len(x.shape))
    if not x.size:
        return builder.map(like, lambda _: constant(combine in ("and", "mul"), like.dtype))
    dtype = torch.bool if is_test else like.dtype
    if dtype == torch.bool and not is_test:
        combine = "or" if combine in ("add", "max") else "and"
    if x.dtype != dtype:
        order = sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis])
        converted = builder.copy(x.permuted(*order), form([x.shape[axis] for axis in order], dtype))
        x = converted.permuted(*map(order.index, range(len(order))))
    total = builder.reduced(x, axes, combine)
    return total if keep else total.permuted(*(axis for axis in range(len(x.shape)) if axis not in axes))


for _name, _combine in {
    "sum": "add",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
    "all": "and",
    "any": "or",
}.items():
    PRIMITIVES[_name] = functools.partial(_reduce, _combine)


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in listed(axes, x.ndim))


@decomposition("mean", widen=True)
def _mean(x: Tensor, axes: Axes = None, keep: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(listed(axes, x.ndim), keep, dtype=dtype and working(dtype)) / _count(x, axes)


@decomposition("var_mean", widen=True)
def _var_mean(
    x: Tensor, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    # Torch works in float64 here, so a spread that is small beside the mean is not lost.
    x = x.double()
    squares = (x - _mean(x, axes, True)).square().sum(listed(axes, x.ndim), keepdim)
    return squares / max(0, _count(x, axes) - (1 if correction is None else correction)), _mean(
        x, axes, keepdim
    )


@decomposition("std_mean", widen=True)
def _std_mean(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **options)
    return variance.sqrt(), mean


DECOMPOSITIONS["var"] = lambda *args, **options: _var_mean(*args, **options)[0]
DECOMPOSITIONS["std"] = lambda *args, **options: _std_mean(*args, **options)[0]


@decomposition("linalg_vector_norm", widen=True)
def _norm(
    x: Tensor, order: float = 2, axes: Axes = None, keep: bool = False, dtype: torch.dtype | None = None
) -> object:
    x, axes = x.to(working(dtype or x.dtype)), listed(axes, x.ndim)
    if order == 2:
        return x.square().sum(axes, keep).sqrt()
    if order == 1:
        return x.abs().sum(axes, keep)
    return x.abs().amax(axes, keep) if order == math.inf and x.numel() else NotImplemented


@decomposition("logsumexp", widen=True)
def _log_sum_exp(x: Tensor, axes: Axes, keep: bool = False) -> object:
    if not x.numel() or not x.is_floating_point():
        return NotImplemented
    axes = listed(axes, x.ndim)
    largest = x.amax(axes, True)
    largest = largest.masked_fill(largest.isinf(), 0)
    total = (x - largest).exp().sum(axes, True).log() + largest
    return total if keep else total.squeeze(axes)


def _define_extremes(name: str) -> None:
    def extreme(x: Tensor, axes: Axes, keep: bool) -> object:
        return getattr(x, f"a{name}")(listed(axes, x.ndim), keep)

    @decomposition(f"arg{name}")
    def first_place(x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
        if axis is None or not x.ndim:
            return first_place(x.reshape(-1), 0).reshape([1] * x.ndim * keep)
        size = x.shape[axis]
        places = torch.arange(size, device=x.device).view(size, *[1] * (x.ndim - 1 - axis % x.ndim))
        return torch.where((x == extreme(x, axis, True)) | x.isnan(), places, size).amin(axis, keep)

    @decomposition(name)
    def value_and_place(x: Tensor, axis: int | None = None, keep: bool = False) -> object:
        if isinstance(axis, Tensor):
            return NotImplemented
        return (
            extreme(x, axis, keep) if axis is None else (extreme(x, axis, keep), first_place(x, axis, keep))
        )


_define_extremes("max")
_define_extremes("min")


@primitive("sum_backwards")
def _sum_backwards(builder: Builder, like: Form, x: View, decay: View) -> View:
    own = form(x.shape, working(x.dtype))
    out, inputs = blank(own), [builder.copy(v, own) for v in (x, decay)]
    if x.size:
        builder.statements.append(
            Call("recurrence", inputs, [out], [x.shape[0], x.size // x.shape[0]], x.size)
        )
    return out


@decomposition("cumsum")
def _running_sum(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> object:
    if not x.ndim or not x.numel() or dtype == torch.bool:
        return NotImplemented
    x = x.to(dtype or x.dtype)
    # Torch adds float32 up in float64.
    steps = x.to(torch.float64 if x.is_floating_point() else torch.int64).transpose(axis, 0).flip(0)
    return sum_backwards(steps, torch.ones_like(steps)).flip(0).transpose(axis, 0)


@primitive("order")
def _order(builder: Builder, like: Form, keys: View, descending: bool) -> View:
    dtype = working(keys.dtype) if keys.dtype.is_floating_point else torch.int64
    out, length = blank(form(keys.shape, torch.int64)), keys.shape[-1]
    scratch = blank(form((2, keys.size), torch.int64))
    inputs, numbers = [builder.copy(keys, form(keys.shape, dtype))], [keys.size // length, length, descending]
    builder.statements.append(Call("order", inputs, [out, scratch], numbers, 8 * keys.size))
    return out


@decomposition("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> object:
    if not x.ndim or not x.numel():
        return NotImplemented
    order = torch.ops.functional_rl.order(x.transpose(dim, -1), descending).transpose(dim, -1)
    return x.gather(dim, order), order
