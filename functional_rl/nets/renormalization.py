"""Batch renormalisation (Ioffe, 2017), with the constants of CrossQ."""

import torch
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl._base.holding import held

STATISTICS = ("mean", "variance", "count")
_MOMENTUM, _EPSILON, _LARGEST_RATIO, _LARGEST_SHIFT = 0.01, 1e-3, 3.0, 5.0


def initial_statistics(features: int) -> tuple[Tensor, ...]:
    return torch.zeros(features), torch.ones(features), torch.tensor(0)


def renormalize(
    x: Tensor, statistics: tuple[Tensor, ...], training: bool, warmup: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Standardise [B, features]. For its first `warmup` training calls this is plain batch normalisation."""
    mean, variance, count = statistics
    # One row has no spread of its own, so it is treated as in evaluation.
    if not training or x.shape[:-1] == (1,):
        return (x - mean) * (variance + _EPSILON).rsqrt(), statistics
    if x.ndim != 2:
        raise InputError(f"batch renormalisation trains on [B, features], got {list(x.shape)}")
    batch_mean = x.mean(0)
    centred = x - batch_mean
    batch_variance = centred.square().sum(0) / (len(x) - 1)
    batch_std, std = (batch_variance + _EPSILON).sqrt(), (variance + _EPSILON).sqrt()
    ratio = (batch_std / std).clamp(1 / _LARGEST_RATIO, _LARGEST_RATIO)
    shift = ((batch_mean - mean) / std).clamp(-_LARGEST_SHIFT, _LARGEST_SHIFT)
    ratio, shift = (torch.where(count >= warmup, held(v), plain) for v, plain in ((ratio, 1.0), (shift, 0.0)))
    pairs = (mean, batch_mean), (variance, batch_variance)
    moved = (old + _MOMENTUM * (held(new) - old) for old, new in pairs)
    return centred * (ratio / batch_std) + shift, (*moved, count + 1)
