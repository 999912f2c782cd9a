"""How to read what a container holds, whatever its size."""

import collections
import functools
import itertools
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from functional_rl._compiler.guards.values import MISSING, Items, Read

Key = TypeVar("Key")
# Up to this many items get a guard each. More share one.
_MOST_ITEMS = 4096
# Up to this many bytes are copied. Of more, a checksum is kept.
_MOST_BYTES = 1 << 24
_CHUNK = 1 << 16


class Part(NamedTuple):
    """Something to watch. `place` tells it from the container's other parts."""

    place: object
    read: Read
    name: object = None


def entry(mapping: Mapping[Key, object], key: Key) -> Part:
    # A subclass's own `get` may compute its answer.
    get = dict.get.__get__(mapping) if isinstance(mapping, dict) else mapping.get
    return Part(key, functools.partial(get, key, MISSING), key)


def of_dict(mapping: dict[object, object]) -> Iterator[Part]:
    if len(mapping) > _MOST_ITEMS:
        yield Part(Items, lambda: Items(itertools.chain.from_iterable(dict.items(mapping))))
        return
    # The order of the keys matters to a loop over them.
    yield Part(len, functools.partial(tuple if len(mapping) > 1 else len, mapping))
    for key in list(dict.keys(mapping)):
        yield entry(mapping, key)


def of_sequence(items: list[object] | collections.deque[object]) -> Iterator[Part]:
    if len(items) > _MOST_ITEMS:
        yield Part(Items, functools.partial(Items, items))
        return
    yield Part(len, functools.partial(len, items))
    for index in range(len(items)):
        yield Part(index, functools.partial(_item, items, index))


def _item(items: list[object] | collections.deque[object], index: int) -> object:
    return items[index] if index < len(items) else MISSING


def of_set(members: set[object]) -> Iterator[Part]:
    yield Part(None, functools.partial(frozenset, members))


def of_array(array: np.ndarray) -> Iterator[Part]:
    yield Part(len, functools.partial(operator.attrgetter("shape", "dtype"), array))
    yield Part(None, functools.partial(_values, array))


def of_buffer(buffer: Any) -> Iterator[Part]:
    """For a bytearray, an `array.array` and the like. A view that we kept would forbid resizing it."""

    def read() -> object:
        try:
            view = memoryview(buffer)
        except ValueError:  # It was closed.
            return MISSING
        is_small = view.nbytes <= _MOST_BYTES or not view.c_contiguous
        return view.tobytes() if is_small else (view.nbytes, zlib.crc32(view))

    yield Part(None, read)


def of_table(table: Any) -> Iterator[Part]:
    """For a pandas series or frame."""
    yield Part(len, lambda: Items(table.axes))
    yield Part(None, lambda: _values(table.to_numpy()))


def _values(array: np.ndarray) -> object:
    if array.dtype.hasobject:
        return Items(array.flat)
    if array.nbytes <= _MOST_BYTES:
        return array.tobytes()
    return None if _is_read_only(array) else _checksum(array)


def _is_read_only(array: np.ndarray | bytes | None) -> bool:
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return array is None or memoryview(array).readonly
    except TypeError:  # Such as a tensor's memory.
        return False


def _checksum(array: np.ndarray) -> int:
    total = 0
    chunks: Any = np.nditer(array, ["external_loop", "buffered"], buffersize=_CHUNK)
    for chunk in chunks:
        total = zlib.crc32(chunk.tobytes(), total)
    return total
