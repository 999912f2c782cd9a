"""Threefry-2x32 with 20 rounds (Salmon et al., 2011), as one torch operator.

One operator instead of 150 keeps traces short. `jit` makes one kernel of `encrypt` on a GPU, and
calls a C++ twin on the CPU.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl._base.torch_internals import VmapInfo

WORD = 0xFFFFFFFF
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def encrypt(first: Any, second: Any, counter: Any) -> tuple[Any, Any]:
    """Works on int64 tensors, NumPy arrays and a kernel's values alike. The key is two 32-bit words."""
    schedule = (first, second, first ^ second ^ 0x1BD11BDA)
    x = (counter + first) & WORD
    y = ((counter >> 32) + second) & WORD
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (((y << bits) | (y >> (32 - bits))) ^ x) & WORD
        x = (x + schedule[group % 3]) & WORD
        y = (y + (schedule[(group + 1) % 3] + group)) & WORD
    return x, y


def in_tensor_ops(key: Tensor, start: Tensor, count: int) -> Tensor:
    """Encrypt the counters `start` to `start + count - 1`: [..., 2] and [...] give [..., 2, count]."""
    counter = start.unsqueeze(-1) + torch.arange(count, device=start.device)
    return torch.stack(encrypt(key[..., :1], key[..., 1:], counter), -2)


def _in_numpy(key: Tensor, start: Tensor, count: int) -> Tensor:
    # On small arrays NumPy's cost per operation is a fraction of torch's.
    words, counter = key.numpy(), start.numpy()[..., None] + np.arange(count)
    return torch.from_numpy(
        np.ascontiguousarray(np.stack(encrypt(words[..., :1], words[..., 1:], counter), -2))
    )


def _shape_only(key: Tensor, start: Tensor, count: int) -> Tensor:
    return key.new_empty((*key.shape, count))


def _batched(
    info: VmapInfo, axes: tuple[int | None, ...], key: Tensor, start: Tensor, count: int
) -> tuple[Tensor, int]:
    key, start = (
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip((key, start), axes, strict=False)
    )
    return threefry(key, start, count), 0


_NAME = "functional_rl::threefry"
torch.library.define(_NAME, "(Tensor key, Tensor start, int count) -> Tensor")
torch.library.impl(_NAME, "default", in_tensor_ops)
torch.library.impl(_NAME, "cpu", _in_numpy)
torch.library.register_fake(_NAME, _shape_only)
torch.library.register_vmap(_NAME, _batched)
threefry = torch.ops.functional_rl.threefry.default
