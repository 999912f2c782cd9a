"""The layers and losses that networks use most, and the list of those for which torch's own formulas serve.

Torch's formulas take two seconds to import, which is why the usual ones are written out here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl._compiler.cpu.operators.tables import DECOMPOSITIONS, decomposition

# Each agrees with the operator itself on torch's samples.
_FROM_TORCH = """
    _adaptive_avg_pool2d _native_batch_norm_legit _prelu_kernel _prelu_kernel_backward _safe_softmax
    _weight_norm_interface addr aminmax binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu count_nonzero deg2rad diag_embed fmax fmin glu glu_backward
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward heaviside isneginf
    isposinf linalg_cross logit nansum native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward nll_loss_backward nll_loss_forward pixel_shuffle pixel_unshuffle rad2deg
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d rot90 sinc softshrink
    softshrink_backward take trace unfold_backward
"""


def _by_torch(name: str, *args: object, **kwargs: object) -> Any:
    from torch._decomp import decomposition_table

    formula = decomposition_table.get(getattr(torch.ops.aten, name).default)
    return formula(*args, **kwargs) if formula else NotImplemented


DECOMPOSITIONS.update({f"{name}.default": functools.partial(_by_torch, name) for name in _FROM_TORCH.split()})


def _below_largest(x: Tensor, axis: int) -> Tensor:
    return x - x.amax(axis, True) if x.numel() else x


@decomposition("_softmax", widen=True)
def _softmax(x: Tensor, axis: int, to_float: bool) -> Tensor:
    grown = _below_largest(x, axis).exp()
    return grown / grown.sum(axis, True)


@decomposition("_log_softmax", widen=True)
def _log_softmax(x: Tensor, axis: int, to_float: bool) -> Tensor:
    x = _below_largest(x, axis)
    return x - x.exp().sum(axis, True).log()


@decomposition("_softmax_backward_data", widen=True)
def _softmax_backward(gradient: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return y * (gradient - (gradient * y).sum(axis, True))


@decomposition("_log_softmax_backward_data", widen=True)
def _log_softmax_backward(gradient: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return gradient - y.exp() * gradient.sum(axis, True)


@decomposition("native_layer_norm", widen=True)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> object:
    if not x.numel():
        return NotImplemented
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, True)
    scale = ((x - mean).square().mean(axes, True) + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@decomposition("native_layer_norm_backward", widen=True)
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: object,
) -> object:
    axes, normal = list(range(-len(shape), 0)), (x - mean) * scale
    inner = gradient if weight is None else gradient * weight
    of_x = (inner - inner.mean(axes, True) - normal * (inner * normal).mean(axes, True)) * scale
    return of_x, *(part.sum_to_size(shape) for part in (gradient * normal, gradient))


@decomposition("log_sigmoid_forward", widen=True)
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    small = (-x.abs()).exp()
    return x.clamp(max=0) - small.log1p(), small


@decomposition("log_sigmoid_backward", widen=True)
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    return gradient * (-x).sigmoid()


@decomposition("nan_to_num")
def _nan_to_num(
    x: Tensor, nan: float | None = None, above: float | None = None, below: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x
    largest = torch.finfo(x.dtype).max
    finite = x.masked_fill(x == math.inf, largest if above is None else above)
    return finite.masked_fill(x == -math.inf, -largest if below is None else below).masked_fill(
        x.isnan(), nan or 0
    )


def _define_loss(name: str, loss: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
    """Both are functions of the error. Torch numbers its reductions none, mean and sum."""

    @decomposition(name, widen=True)
    def forward(x: Tensor, target: Tensor, reduction: int = 1, *options: float) -> object:
        losses = loss(x - target, *options)
        return (losses.sum() if reduction == 2 else losses.mean()) if reduction else losses

    @decomposition(f"{name}_backward", widen=True)
    def backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, *options: float) -> object:
        return slope(x - target, *options) * gradient / (x.numel() if reduction == 1 else 1)


def _huber(error: Tensor, delta: float = 1.0) -> Tensor:
    return torch.where(error.abs() < delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


_define_loss("mse_loss", torch.square, lambda error: 2 * error)
_define_loss("huber_loss", _huber, lambda error, delta: error.clamp(-delta, delta))
_define_loss(
    "smooth_l1_loss",
    lambda error, beta=1.0: _huber(error, beta) / beta if beta else error.abs(),
    lambda error, beta: (error / beta).clamp(-1, 1) if beta else error.sign(),
)
