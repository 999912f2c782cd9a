"""Reads and writes the state of the global generators of NumPy, Python and torch, in under a microsecond.

Their own getters and setters take 100 µs together, ten times the step of a small environment. So the state
is copied where it lies. It is found by known values and then tried, and if that fails, the setters serve.
"""

import contextlib
import ctypes
import pickle
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from functional_rl.envs.host._torch_generator import address_of
from functional_rl.tree import Tree

# It means something only in this process and its forks.
State = Any
# All three are Mersenne Twisters, of this many 32-bit words.
_WORDS = 624
_MARK = 0x5EED_1234_ABCD_0001
_TORCH_HEADER, _TORCH_BYTES, _TORCH_SPARE = 512, 2544, 2528
# A user may give np.random other bits. Environments draw from these all the same.
_BITS = get_bit_generator()
_BITS = _BITS if isinstance(_BITS, np.random.MT19937) else np.random.MT19937()


class Generator(NamedTuple):
    """The slow way to a generator's state, which is JSON values that any version can read."""

    name: str
    get: Callable[[], Tree]
    set: Callable[[Tree], None]


class _Access(NamedTuple):
    read: Callable[[], State]
    write: Callable[[State], None]
    are_at: Callable[[State], bool]


def _get_numpy() -> list[Any]:
    _, words, *rest = np.random.get_state()
    return [np.asarray(words, "<u4").tobytes().hex(), *rest]


def _set_numpy(state: list[Tree]) -> None:
    words, position, has_spare, spare = state
    # NumPy would read from any position.
    position = min(max(position, 0), _WORDS)
    np.random.set_state(("MT19937", np.frombuffer(bytes.fromhex(words), "<u4"), position, has_spare, spare))


def _get_python() -> list[Any]:
    version, words, spare = random.getstate()
    return [version, np.array(words, "<u4").tobytes().hex(), spare]


def _set_python(state: list[Tree]) -> None:
    version, words, spare = state
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), spare))


GENERATORS = (
    Generator("numpy.random", _get_numpy, _set_numpy),
    Generator("Python's random", _get_python, _set_python),
    Generator(
        "torch's global random generator",
        lambda: torch.get_rng_state().numpy().tobytes().hex(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)),
    ),
)


def seed_all(seed: int) -> None:
    """Each gets a seed of its own, or two of them would give the same bits."""
    random.seed(seed)
    np.random.seed([random.getrandbits(32), random.getrandbits(32)])
    torch.default_generator.manual_seed(random.getrandbits(32))


def read_slowly() -> State:
    return pickle.dumps([generator.get() for generator in GENERATORS])


def write_slowly(state: State) -> None:
    for generator, own in zip(GENERATORS, pickle.loads(state), strict=True):
        generator.set(own)


SLOWLY = _Access(read_slowly, write_slowly, lambda state: read_slowly() == state)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _around(address: int, searched: int, known: bytes, before: int, size: int) -> memoryview:
    return _memory(address + _memory(address, searched).tobytes().index(known) - before, size)


def _in_object(owner: object, known: bytes, before: int) -> memoryview:
    return _around(id(owner), type(owner).__basicsize__, known, before, before + len(known))


def _in_place() -> _Access:
    """Each keeps its position beside its words, and a spare one of a pair of normal numbers."""
    python: Any = random.random.__self__  # type: ignore[attr-defined]
    legacy: Any = np.random.normal.__self__  # type: ignore[attr-defined]
    seed_all(0)
    np.random.normal()
    _, words, position, _, spare = np.random.get_state()
    numpy_words = _in_object(_BITS, np.asarray(words).tobytes() + struct.pack("i", position), 0)
    numpy_spare = _in_object(legacy, struct.pack("d", spare), 8)
    *own, position = random.getstate()[1]
    python_words = _in_object(python, struct.pack(f"i{_WORDS}I", position, *own), 0)
    torch.default_generator.manual_seed(_MARK)
    mark = struct.pack("Q", _MARK)
    torch_words = _around(address_of(torch.default_generator), _TORCH_HEADER, mark, 0, _TORCH_BYTES)
    # The spare comes last, so finding it shows that all before it is the generator's.
    _torch_normal()
    [spare] = struct.unpack_from("d", torch_words, _TORCH_SPARE)
    if spare != _torch_normal():
        raise ValueError("torch keeps its state in another way")

    def read() -> State:
        return (
            numpy_words.tobytes(),
            numpy_spare.tobytes(),
            python_words.tobytes(),
            python.gauss_next,
            torch_words.tobytes(),
        )

    def write(state: State) -> None:
        numpy_words[:], numpy_spare[:], python_words[:], python.gauss_next, torch_words[:] = state

    def are_at(state: State) -> bool:
        # Unlike ==, `startswith` compares with a view at the speed of memory.
        return bool(
            state[0].startswith(numpy_words)
            and state[1].startswith(numpy_spare)
            and state[2].startswith(python_words)
            and state[3] == python.gauss_next
            and state[4].startswith(torch_words)
        )

    return _Access(read, write, are_at)


def _torch_normal() -> float:
    return torch.empty((), dtype=torch.float64, device="cpu").normal_().item()


def _brings_back_all(access: _Access) -> bool:
    """Once with spare numbers and once without."""
    for _ in range(2):
        state, expected = access.read(), read_slowly()
        seed_all(1)
        access.write(state)
        if read_slowly() != expected:
            return False
        np.random.normal(), random.gauss(), _torch_normal()
    return True


def _take_bits() -> Any:
    """Give np.random our bits. Return what `_give_back_bits` needs."""
    theirs = get_bit_generator(), np.random.get_state(legacy=False)
    set_bit_generator(_BITS)
    return theirs


def _give_back_bits(theirs: Any) -> None:
    set_bit_generator(theirs[0])
    np.random.set_state(theirs[1])


def _fastest() -> _Access:
    bits = _take_bits()
    found = read_slowly()
    try:
        with contextlib.suppress(ValueError, AttributeError):
            if sys.implementation.name == "cpython":
                access = _in_place()
                if _brings_back_all(access):
                    return access
        return SLOWLY
    finally:
        write_slowly(found)
        _give_back_bits(bits)


read, write, are_at = _fastest()


def set_aside() -> Any:
    """Call it before any `read` or `write`, and give the result to `put_back` afterwards."""
    bits = None if get_bit_generator() is _BITS else _take_bits()
    return bits, read()


def put_back(found: Any) -> None:
    bits, state = found
    write(state)
    if bits:
        _give_back_bits(bits)
