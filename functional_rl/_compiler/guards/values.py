"""What a guard is, and when a value counts as unchanged."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

Read = Callable[[], Any]

MISSING = object()
SCALARS = (bool, int, float, complex, str, bytes)


class Guard(NamedTuple):
    """`read()` gave `value` when the function was traced. One that stands for many lists them as `parts`."""

    read: Read
    value: Any
    name: str
    parts: tuple["Guard", ...] = ()


class Memory(NamedTuple):
    address: int
    shape: torch.Size
    strides: tuple[int, ...]


class Items(tuple[object, ...]):
    """All that a large container held at one time."""


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is tuple or kind is Items:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, float | complex | np.generic):
        # Unlike ==, this tells 0.0 from -0.0 and finds NaN equal to itself.
        return repr(a) == repr(b)
    return isinstance(a, (*SCALARS, frozenset, Memory, np.dtype)) and bool(a == b)
