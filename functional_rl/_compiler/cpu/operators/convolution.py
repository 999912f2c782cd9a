"""Convolutions of images, as matrix products over their windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.cpu.building import Builder, blank, form
from functional_rl._compiler.cpu.operators.tables import decomposition, primitive
from functional_rl._compiler.cpu.statements import Call, View

# Images, [B, H, W, C], to a convolution's windows, [B, rows, columns, height, width, C], and the adjoint.
_NAME = "functional_rl::windows"
torch.library.define(_NAME, "(Tensor x, SymInt[] shape, int down, int across) -> Tensor")
torch.library.register_fake(_NAME, lambda x, shape, down, across: x.new_empty(shape))
_windows = torch.ops.functional_rl.windows.default


@primitive("windows")
def _cut_or_add_up(builder: Builder, like: Form, x: View, shape: Sequence[int], *strides: int) -> View:
    out, is_adjoint = blank(form(shape, like.dtype)), len(shape) == 4
    images, cut = (out, x) if is_adjoint else (x, out)
    numbers = [is_adjoint, *images.shape, *cut.shape[1:5], *strides]
    builder.statements.append(Call("windows", [builder.contiguous(x)], [out], numbers, cut.size))
    return out


class _Convolution(NamedTuple):
    """As products of [groups, pixels, window] by [groups, window, outputs], with the channels last."""

    images: torch.Size
    weight: torch.Size
    stride: list[int]
    padding: list[int]
    groups: int

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, *options: Any) -> "_Convolution | None":
        stride, padding, dilation, transposed, _, groups = options
        if x.ndim != 4 or x.dtype != torch.float32 or transposed or math.prod(dilation) != 1 or not x.numel():
            return None
        return cls(x.shape, weight.shape, [*stride, *stride][:2], [*padding, *padding][:2], groups)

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

    def channels_last(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self.groups, -1)).permute(1, 0, 3, 4, 2)

    def channels_first(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        return x.reshape(self.groups, self.images[0], *sides, -1).permute(1, 0, 4, 2, 3).flatten(1, 2)

    def pad(self, x: Tensor, sign: int) -> Tensor:
        down, across = (sign * pad for pad in self.padding)
        return torch.constant_pad_nd(x, [0, 0, across, across, down, down]) if down or across else x

    def windows(self, x: Tensor) -> Tensor:
        cut: Tensor = _windows(self.pad(self.channels_last(x).flatten(0, 1), 1), self.cut, *self.stride)
        return cut.view(self.groups, -1, self.weight[1:].numel())

    def filters(self, weight: Tensor) -> Tensor:
        return weight.permute(0, 2, 3, 1).reshape(self.groups, -1, self.weight[1:].numel())


@decomposition("convolution")
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> object:
    if (own := _Convolution.of(x, weight, *options)) is None:
        return NotImplemented
    product = own.windows(x).bmm(own.filters(weight).mT)
    return own.channels_first(
        product if bias is None else product + bias.reshape(own.groups, 1, -1), own.sides
    )


@decomposition("convolution_backward")
def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, _: object, *options: Sequence[int] | int
) -> object:
    if (own := _Convolution.of(x, weight, *options[:-1])) is None:
        return NotImplemented
    rows = own.channels_last(gradient).flatten(1, 3)
    of_windows = rows.bmm(own.filters(weight)).view(own.cut)
    of_images = own.pad(_windows(of_windows, own.padded, *own.stride), -1)
    of_filters = rows.mT.bmm(own.windows(x)).view(weight.shape[0], *own.cut[3:])
    return own.channels_first(of_images, x.shape[2:]), of_filters.permute(0, 3, 1, 2), rows.sum(1).flatten()
