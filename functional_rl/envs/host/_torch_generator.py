"""The one private part of torch that environments need."""

import torch


def address_of(generator: torch.Generator) -> int:
    """Where its C++ object lies."""
    address: int = generator._cdata  # type: ignore[attr-defined]
    return address
