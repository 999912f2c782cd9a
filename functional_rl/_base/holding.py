"""`held`: a value that is constant for an update's own gradient, and not for one taken from outside."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from torch import Tensor

from functional_rl._base import torch_transforms as transforms

P = ParamSpec("P")
R = TypeVar("R")
# How many transforms were running as the update began, or None outside an update.
_outer: contextvars.ContextVar[int | None] = contextvars.ContextVar(
    "transforms around the update", default=None
)


def held(x: Tensor) -> Tensor:
    """Stop the gradients that began inside the running update. Outside an update, stop them all."""
    outer = _outer.get()
    return x.detach() if outer is None else transforms.without_gradients_beyond(x, outer)


@contextlib.contextmanager
def _beyond(outer: int | None) -> Iterator[None]:
    token = _outer.set(outer)
    try:
        yield
    finally:
        _outer.reset(token)


def as_update(fn: Callable[P, R]) -> Callable[P, R]:
    """The function whose own gradients are those that begin inside it."""

    @functools.wraps(fn)
    def update(*args: P.args, **kwargs: P.kwargs) -> R:
        with _beyond(len(transforms.active_transforms())):
            return fn(*args, **kwargs)

    return update


def for_a_subtrace() -> contextlib.AbstractContextManager[None]:
    """For a body that is traced apart, where autograd on stand-ins replaces the running gradient."""
    outer = _outer.get()
    is_own = outer is None or "Grad" in transforms.active_transforms()[outer:]
    return _beyond(None if is_own else 0)
