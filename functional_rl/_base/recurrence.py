"""`y[t] = x[t] + decay[t] * y[t + 1]` along axis 0, as one operator, with a C++ twin for `jit`."""

import torch
from torch import Tensor

from functional_rl._base.torch_internals import VmapInfo


def _by_doubling(x: Tensor, decay: Tensor) -> Tensor:
    y, decay = (v.clone(memory_format=torch.contiguous_format) for v in (x, decay))
    span = 1
    while span < len(y):
        # A cut must also stop a NaN.
        y[:-span] += torch.where(decay[:-span] == 0, 0.0, decay[:-span] * y[span:])
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return y


def differentiably(x: Tensor, decay: Tensor) -> Tensor:
    """The same in operators that have derivatives of every order."""
    y, span = x, 1
    while span < len(y):
        # A cut must also stop a NaN, but a decay of 0 has a derivative too.
        later = torch.where((decay[:-span] == 0) & ~y[span:].isfinite(), 0.0, y[span:])
        y = torch.cat([y[:-span] + decay[:-span] * later, y[-span:]])
        decay = torch.cat([decay[:-span] * decay[span:], decay[-span:]])
        span *= 2
    return y


def _batched(info: VmapInfo, axes: tuple[int | None, ...], *operands: Tensor) -> tuple[Tensor, int]:
    x, decay = (
        v.unsqueeze(-1).expand(*v.shape, info.batch_size) if axis is None else v.movedim(axis, -1)
        for v, axis in zip(operands, axes, strict=True)
    )
    return sum_backwards(x, decay), x.ndim - 1


_NAME = "functional_rl::sum_backwards"
torch.library.define(_NAME, "(Tensor x, Tensor decay) -> Tensor")
torch.library.impl(_NAME, "default", _by_doubling)
torch.library.register_fake(_NAME, lambda x, decay: x.new_empty(x.shape))
torch.library.register_vmap(_NAME, _batched)
sum_backwards = torch.ops.functional_rl.sum_backwards.default
