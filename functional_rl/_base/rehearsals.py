"""Marks the calls that the library makes on made-up numbers, to check or to measure a user's code."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

# A worker that is forked meanwhile inherits this, and never leaves the block.
_process: contextvars.ContextVar[int | None] = contextvars.ContextVar("rehearsing_process", default=None)


def is_rehearsing() -> bool:
    return _process.get() == os.getpid()


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Inside, `frl.debug.print` shows nothing and a NaN is no fault. What is compiled here prints later."""
    token = _process.set(os.getpid())
    try:
        yield
    finally:
        _process.reset(token)
