"""Pooling of images, as reductions over their windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl._compiler.cpu.operators.tables import decomposition

Pair = Sequence[int]


def _windows(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, outside: float) -> Tensor:
    """Images [..., H, W] as [..., rows, columns, height, width]."""
    stride = stride or kernel
    padded = torch.constant_pad_nd(x, [padding[-1], padding[-1], padding[0], padding[0]], outside)
    return padded.unfold(-2, kernel[0], stride[0]).unfold(-2, kernel[-1], stride[-1])


def _places(images: Tensor) -> Tensor:
    return torch.arange(images.shape[-2:].numel(), device=images.device).view(images.shape[-2:])


@decomposition("max_pool2d_with_indices")
def _max_pool(
    x: Tensor,
    kernel: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    dilation: Pair = (1,),
    ceil: bool = False,
) -> object:
    if ceil or math.prod(dilation) != 1 or not x.is_floating_point() or not x.numel():
        return NotImplemented
    windows, places = (
        _windows(x, kernel, stride, padding, -math.inf),
        _windows(_places(x), kernel, stride, padding, -1),
    )
    largest = windows.amax((-2, -1))
    # Torch names the first of equal numbers, but the last NaN.
    is_largest = (windows == largest[..., None, None]) & (places >= 0)
    first = torch.where(is_largest, places, x.shape[-2:].numel()).amin((-2, -1))
    return largest, torch.where(
        largest.isnan(), torch.where(windows.isnan(), places, -1).amax((-2, -1)), first
    )


@decomposition("max_pool2d_with_indices_backward", widen=True)
def _max_pool_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    zeros = gradient.new_zeros(*x.shape[:-2], x.shape[-2:].numel())
    return zeros.scatter_add(-1, options[-1].flatten(-2), gradient.flatten(-2)).view(x.shape)


@decomposition("avg_pool2d", widen=True)
def _mean_pool(x: Tensor, kernel: Pair, stride: Pair = (), padding: Pair = (0,), *options: int) -> object:
    if options or not x.is_floating_point() or not x.numel():
        return NotImplemented
    return _windows(x, kernel, stride, padding, 0).mean((-2, -1))


@decomposition("avg_pool2d_backward", widen=True)
def _mean_pool_backward(
    gradient: Tensor, x: Tensor, kernel: Pair, stride: Pair, padding: Pair, *options: bool | int | None
) -> object:
    if options != (False, True, None) or not x.numel():
        return NotImplemented
    # What falls on the padding goes to a spare place at the end.
    size = x.shape[-2:].numel()
    places = _windows(_places(x), kernel, stride, padding, size)
    shares = (gradient / places.shape[-2:].numel())[..., None, None].expand(*x.shape[:-2], *places.shape)
    totals = gradient.new_zeros(*x.shape[:-2], size + 1).index_add(-1, places.flatten(), shares.flatten(-4))
    return totals[..., :size].reshape(x.shape)
