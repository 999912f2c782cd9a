"""Sorts, running sums and convolutions in terms of our own kernels, so that their step can be a tape."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl import _recurrence
from functional_rl._compiler.aliases import example, memory_order
from functional_rl._compiler.cpu import kernels

aten = torch.ops.aten


def replacement(node: Any) -> Callable[..., Any] | None:
    """A function of the node's arguments that gives its results, if there is one."""
    if not node.args or not isinstance(node.args[0], fx.Node) or node.target not in _STAND_INS:
        return None
    x = example(node.args[0])
    return _STAND_INS[node.target](node) if x.dtype in kernels.C_TYPES and x.ndim and x.numel() else None


def _laid_out_like(x: Any, wanted: Tensor) -> Any:
    """The views that follow a traced operator count on its strides."""
    order = memory_order(wanted)
    stored = aten.clone.default(aten.permute.default(x, order), memory_format=torch.contiguous_format)
    return aten.permute.default(stored, [order.index(axis) for axis in range(len(order))])


def _sort(node: Any) -> Callable[..., Any]:
    values, places = node.meta["val"]

    def sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
        order = aten.transpose.int(kernels.order(aten.transpose.int(x, dim, -1), descending), dim, -1)
        return _laid_out_like(aten.gather.default(x, dim, order), values), _laid_out_like(order, places)

    return sort


def _running_sum(node: Any) -> Callable[..., Any] | None:
    def cumsum(x: Any, dim: int, dtype: torch.dtype | None = None) -> Any:
        steps = aten.flip.default(aten.transpose.int(x, dim, 0), [0])
        sums = aten.flip.default(kernels.recurrence(steps, aten.ones_like.default(steps)), [0])
        return _laid_out_like(aten.transpose.int(sums, dim, 0), example(node))

    # Torch adds float32 up in float64.
    return cumsum if example(node).dtype == example(node.args[0]).dtype != torch.float32 else None


class _Convolution(NamedTuple):
    """As products of [groups, pixels, window] by [groups, window, outputs], with the channels last."""

    images: torch.Size
    weight: torch.Size
    stride: list[int]
    padding: list[int]
    groups: int

    @property
    def padded(self) -> list[int]:
        sides = [side + 2 * pad for side, pad in zip(self.images[2:], self.padding, strict=True)]
        return [self.groups * self.images[0], *sides, self.weight[1]]

    @property
    def sides(self) -> list[int]:
        each = zip(self.padded[1:3], self.weight[2:], self.stride, strict=True)
        return [(side - kernel) // stride + 1 for side, kernel, stride in each]

    @property
    def cut(self) -> list[int]:
        return [self.padded[0], *self.sides, *self.weight[2:], self.weight[1]]

    def channels_last(self, x: Any, sides: Any, shape: list[int]) -> Any:
        grouped = aten.reshape.default(x, [self.images[0], self.groups, -1, *sides])
        return aten.reshape.default(aten.permute.default(grouped, [1, 0, 3, 4, 2]), shape)

    def channels_first(self, x: Any, sides: Any) -> Any:
        grouped = aten.reshape.default(x, [self.groups, self.images[0], *sides, -1])
        return aten.reshape.default(
            aten.permute.default(grouped, [1, 0, 4, 2, 3]), [self.images[0], -1, *sides]
        )

    def pad(self, x: Any, sign: int) -> Any:
        down, across = (sign * pad for pad in self.padding)
        return aten.constant_pad_nd.default(x, [0, 0, across, across, down, down]) if down or across else x

    def windows(self, x: Any) -> Any:
        images = self.channels_last(x, self.images[2:], [-1, *self.images[2:], self.weight[1]])
        cut = kernels.windows(self.pad(images, 1), self.cut, *self.stride)
        return aten.reshape.default(cut, [self.groups, -1, self.weight[1:].numel()])

    def filters(self, weight: Any) -> Any:
        return aten.reshape.default(
            aten.permute.default(weight, [0, 2, 3, 1]), [self.groups, -1, self.weight[1:].numel()]
        )

    def forward(self, wanted: Tensor, x: Any, weight: Any, bias: Any, *_: Any) -> Any:
        product = kernels.matmul(self.windows(x), aten.transpose.int(self.filters(weight), 1, 2))
        if bias is not None:
            product = aten.add.Tensor(product, aten.reshape.default(bias, [self.groups, 1, -1]))
        return _laid_out_like(self.channels_first(product, self.sides), wanted)

    def backward(self, wanted: list[Tensor | None], gradient: Any, x: Any, weight: Any, *_: Any) -> Any:
        rows = self.channels_last(gradient, self.sides, [self.groups, -1, self.weight[0] // self.groups])
        cut = aten.reshape.default(kernels.matmul(rows, self.filters(weight)), self.cut)
        of_images = self.pad(kernels.windows(cut, self.padded, *self.stride), -1)
        of_filters = kernels.matmul(aten.transpose.int(rows, 1, 2), self.windows(x))
        of_filters = aten.reshape.default(of_filters, [self.weight[0], *self.cut[3:]])
        results = (
            self.channels_first(of_images, self.images[2:]),
            aten.permute.default(of_filters, [0, 3, 1, 2]),
            aten.reshape.default(aten.sum.dim_IntList(rows, [1]), [-1]),
        )
        return tuple(
            x if like is None else _laid_out_like(x, like) for x, like in zip(results, wanted, strict=True)
        )


def _convolution(node: Any) -> Callable[..., Any] | None:
    is_forward = node.target is aten.convolution.default
    x, weight, _, stride, padding, dilation, transposed, _, groups = node.args[not is_forward :][:9]
    x, weight = example(x), example(weight)
    if x.ndim != 4 or x.dtype != torch.float32 or transposed or math.prod(dilation) != 1:
        return None
    own = _Convolution(x.shape, weight.shape, [*stride, *stride][:2], [*padding, *padding][:2], groups)
    filters = torch.empty((), dtype=x.dtype).expand(weight.shape[0] // groups, weight.shape[1:].numel())
    if not kernels.can_multiply(filters, filters.T):
        return None
    return functools.partial(own.forward if is_forward else own.backward, node.meta["val"])


_STAND_INS: dict[Any, Callable[[Any], Callable[..., Any] | None]] = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.cumsum.default: _running_sum,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution,
    _recurrence.sum_backwards: lambda node: kernels.recurrence,
}
