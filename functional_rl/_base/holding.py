"""`held`: a value that is constant for an update's own gradient, and not for one taken from outside."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from functional_rl._base import torch_transforms as transforms

P = ParamSpec("P")
R = TypeVar("R")


class _Boundary(NamedTuple):
    """`outer` transforms were running as the update began; it is None outside an update.

    Plain autograd may be a user's own gradient, so it is stopped unless it is known to come `from_outside`.
    """

    outer: int | None
    from_outside: bool


_NONE = _Boundary(None, False)
_boundary = contextvars.ContextVar("the running update", default=_NONE)
_updates: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def held(x: Tensor) -> Tensor:
    """Stop the gradients that began inside the running update. Outside an update, stop them all."""
    outer, from_outside = _boundary.get()
    if outer is None:
        return x.detach()
    has_outer = {"Grad", "Jvp"} & {*transforms.active_transforms()[:outer]} or transforms.in_forward_mode()
    return transforms.without_gradients_beyond(x, outer) if from_outside or has_outer else x.detach()


def has_outer_gradient(x: Tensor) -> bool:
    """Whether a `detach` of it would hide something from a gradient that is taken through the update."""
    return _boundary.get().outer is not None and transforms.is_differentiated(held(x))


@contextlib.contextmanager
def _within(boundary: _Boundary) -> Iterator[None]:
    token = _boundary.set(boundary)
    try:
        yield
    finally:
        _boundary.reset(token)


def _scope(is_functional: bool, begins: bool) -> contextlib.AbstractContextManager[None]:
    outer, from_outside = _boundary.get()
    if not begins and outer is not None:
        return contextlib.nullcontext()
    return _within(_Boundary(len(transforms.active_transforms()), from_outside or is_functional))


def _bounded(fn: Callable[P, R], *, is_functional: bool, begins: bool = True) -> Callable[P, R]:
    # It names no context variable itself, since Ray could not send one to a worker.
    @functools.wraps(fn)
    def update(*args: P.args, **kwargs: P.kwargs) -> R:
        with _scope(is_functional, begins):
            return fn(*args, **kwargs)

    _updates.add(update)
    return update


def as_update(fn: Callable[P, R]) -> Callable[P, R]:
    """For a function whose own gradients are those that it takes with `torch.func`."""
    return _bounded(fn, is_functional=True)


def as_any_update(fn: Callable[P, R]) -> Callable[P, R]:
    """For a user's step, which may take its own gradient with plain autograd too."""
    return fn if fn in _updates else _bounded(fn, is_functional=False)


def as_acting(fn: Callable[P, R]) -> Callable[P, R]:
    """For a function that takes no gradient, and may be a part of a running update's loss."""
    return _bounded(fn, is_functional=True, begins=False)


def for_a_subtrace() -> contextlib.AbstractContextManager[None]:
    """For a body that is traced apart, where autograd on stand-ins replaces the running gradient."""
    outer = _boundary.get().outer
    if outer is None:
        return _within(_Boundary(None, True))
    return _within(_NONE if "Grad" in transforms.active_transforms()[outer:] else _Boundary(0, True))
