"""Sends arrays to a GPU in one copy that the host does not wait for."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Every dtype can be read at a multiple of this.
_ALIGNMENT = 16


def to_device(arrays: Sequence[NDArray[np.generic]], device: torch.device) -> list[Tensor]:
    """The arrays as tensors. On the CPU they share the arrays' memory."""
    tensors = list(map(torch.from_numpy, arrays))
    return tensors if device.type == "cpu" else packed_to(tensors, device)


def packed_to(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copy host tensors to parts of one buffer on the device."""
    starts = np.cumsum([0, *(-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in tensors)]).tolist()

    def parts(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[at : at + x.nbytes].view(x.dtype).view(x.shape)
            for at, x in zip(starts, tensors, strict=False)
        ]

    # Only a copy from pinned memory lets the host go on.
    staged = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    for part, x in zip(parts(staged), tensors, strict=True):
        part.copy_(x)
    return parts(staged.to(device, non_blocking=True))
