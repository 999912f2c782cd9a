"""Turns on the noise of noisy networks alone, without the dropout that a key would turn on too."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator

from torch import Tensor

from functional_rl import random

_source: contextvars.ContextVar[Callable[[], Tensor] | None] = contextvars.ContextVar("noise", default=None)
_STREAM = 0x6E6F6973


@contextlib.contextmanager
def noise_from(key: Tensor) -> Iterator[None]:
    calls = itertools.count(_STREAM)
    token = _source.set(lambda: random.fold_in(key, next(calls)))
    try:
        yield
    finally:
        _source.reset(token)


def next_noise_key() -> Tensor | None:
    source = _source.get()
    return source() if source else None
