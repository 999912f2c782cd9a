"""Lets a trace see calls of other modules' functions, and tells whether the traced function made them."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from functional_rl._compiler import origins

_ABSENT = object()
# What these draw or read, also through other libraries, never reaches the traced function's numbers.
_SELF_SERVING_PACKAGES = {"torch", origins.OURS}
_SELF_SERVING_MODULES = {"tempfile", "logging", "multiprocessing", "warnings", "linecache", "traceback"}


@contextlib.contextmanager
def replacing(replacements: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Set each `(owner, name, value)` for the block. Other threads see it too, so it must serve them."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            usual = vars(owner).get(name, _ABSENT)
            # A module that is imported meanwhile may keep it in a class, where a built-in would not bind.
            setattr(owner, name, staticmethod(value) if inspect.ismodule(owner) else value)
            if usual is _ABSENT:
                stack.callback(delattr, owner, name)
            else:
                stack.callback(setattr, owner, name, usual)
        yield


def callers() -> Iterator[types.FrameType]:
    """This thread's frames, from the innermost that is not the compiler's own."""
    return itertools.dropwhile(is_the_compilers, _frames())


def is_the_compilers(frame: types.FrameType) -> bool:
    return _module(frame).startswith("functional_rl._compiler.")


def _frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _imports_under_way() -> int:
    return sum(frame.f_code.co_filename.startswith("<frozen importlib") for frame in _frames())


class Caller:
    """Make it just before the traced function is called."""

    def __init__(self) -> None:
        # The whole program may be running inside an import.
        self._imports = _imports_under_way()

    def is_the_function(self) -> bool:
        """Whether the intercepted call serves the function, and not an import or a library's own needs."""
        for frame in callers():
            package = origins.package_of(frame.f_code.co_filename)
            if package not in origins.KNOWN_LIBRARIES:
                return _imports_under_way() == self._imports
            if package in _SELF_SERVING_PACKAGES or _module(frame).partition(".")[0] in _SELF_SERVING_MODULES:
                return False
        return False
