"""Spares Python's search for garbage while many objects are made that will stay."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 200_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
