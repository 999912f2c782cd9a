"""The CPU's counterpart of a CUDA graph: kernel calls recorded once, and played without Python.

A tape is int64 words. Each call is the kernel's address, the number of its arguments, and a base and
an offset for each; a zero ends it. Base 0 is zero, for integers. Base 1 is scratch memory, and the rest
are tensors.
"""

import dataclasses
import itertools
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl._compiler.cpu import native

Run = Callable[[list[Tensor]], list[Tensor]]

player = native.packaged("tape", ["const int64_t*"] * 3 + ["int64_t"] * 4)
_ZERO, _SCRATCH, _FIRST_TENSOR = range(3)
_CACHE_LINE = 64
# Recording takes about a second and 40 MB for this many, at every start.
_MOST_CALLS = 30_000


class UnrecordableError(Exception):
    """The function does something other than call kernels on memory that a tape can name."""


@dataclasses.dataclass(eq=False)
class _Block:
    """One allocation: the calls that first and last touch it, and where a tape finds it."""

    size: int
    first: int = -1
    last: int = -1
    is_written: bool = False
    base: int = _SCRATCH
    offset: int = 0


class Recording:
    """The kernel calls that `run(examples)` would make. It may also read `constants`, and take views."""

    def __init__(self, run: Run, examples: list[Tensor], constants: Sequence[Tensor]) -> None:
        self.calls: list[tuple[native.Kernel, list[tuple[_Block | None, int]]]] = []
        self._blocks: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()
        self.examples, self.constants = examples, constants
        self.given = [self._block(x) for x in (*examples, *constants)]
        with native.listening(self._note), _torch.allowing_only_views(UnrecordableError):
            results = run(list(examples))
        position = {id(x): i for i, x in enumerate(examples)}
        self.outputs = [x for x in results if id(x) not in position]
        position |= {id(x): len(examples) + i for i, x in enumerate(self.outputs)}
        self.routes = [position[id(x)] for x in results]
        self.made = [self._block(x) for x in self.outputs]
        self._check()

    def _block(self, tensor: Tensor) -> _Block:
        storage = tensor.untyped_storage()
        return self._blocks.setdefault(storage, _Block(storage.nbytes()))

    def _note(self, kernel: native.Kernel, args: Sequence[Any]) -> None:
        if len(self.calls) == _MOST_CALLS:
            raise UnrecordableError("it makes too many calls")
        places: list[tuple[_Block | None, int]] = []
        for kind, value in zip(kernel.types, args, strict=True):
            if not isinstance(value, Tensor):
                places.append((None, value))
                continue
            block = self._block(value)
            block.first, block.last = len(self.calls) if block.first < 0 else block.first, len(self.calls)
            block.is_written |= not kind.startswith("const")
            places.append((block, int(value.storage_offset()) * value.element_size()))
        self.calls.append((kernel, places))

    def start_building(self) -> None:
        for kernel, _ in self.calls:
            kernel.library.start()

    def used(self) -> list[_Block]:
        """In the order of their first use."""
        return list({block: None for _, places in self.calls for block, _ in places if block})

    def _check(self) -> None:
        given = set(self.given)
        if any(x.numel() == 0 for x in self.constants):
            raise UnrecordableError("an empty constant does not tell where its memory is")
        for tensor, block in zip(self.outputs, self.made, strict=True):
            is_whole = tensor.is_contiguous() and tensor.nbytes == block.size
            if not is_whole or block in given or self.made.count(block) > 1:
                raise UnrecordableError("a result shares its memory")
        if any(not block.is_written and block not in given for block in self.used() + self.made):
            raise UnrecordableError("a tensor was filled by something other than a kernel")


class Tape:
    """Plays a recording. With `members`, that was of one member, and is played for each in parallel.

    A member then runs from start to end on one thread, so its numbers stay in that core's cache.
    """

    def __init__(self, recording: Recording, members: int | None = None) -> None:
        inputs = len(recording.examples)
        self._constants, self._routes, self._members = recording.constants, recording.routes, members or 1
        blanks = [
            torch.empty((members, *x.shape[1:]) if members else x.shape, dtype=x.dtype, device="meta")
            for x in recording.outputs
        ]
        self._outputs = [(tuple(x.shape), x.stride(), x.dtype) for x in blanks]
        self._overwritten = [i for i, block in enumerate(recording.given[:inputs]) if block.is_written]
        tensors = recording.given + recording.made
        self._used = [i for i, block in enumerate(tensors) if block.first >= 0]
        for base, i in enumerate(self._used, _FIRST_TENSOR):
            tensors[i].base = base
        # Members share the constants, which may be views: their offsets count from the storage's start.
        starts = {inputs + i: x.storage_offset() * x.element_size() for i, x in enumerate(self._constants)}
        for i in self._used:
            tensors[i].offset = -int(starts.get(i, 0))
        self._strides = array("q", [0 if i in starts else tensors[i].size for i in self._used])
        self._scratch_bytes = _pack([block for block in recording.used() if block.base == _SCRATCH])
        self._words = _encode(recording)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = list(itertools.starmap(_torch.empty_on_cpu, self._outputs))
        tensors = [*inputs, *self._constants, *outputs]
        pointers = array("q", [tensors[i].data_ptr() for i in self._used])
        addresses = (x.buffer_info()[0] for x in (self._words, pointers, self._strides))
        player(*addresses, len(pointers), self._scratch_bytes, self._members, torch.get_num_threads())
        torch.autograd.graph.increment_version([inputs[i] for i in self._overwritten])
        pool = inputs + outputs
        return [pool[i] for i in self._routes]


def _pack(blocks: list[_Block]) -> int:
    """Give each block the lowest offset that no other block needs meanwhile. Return the bytes spanned."""
    alive: list[_Block] = []
    span = 0
    for block in blocks:
        alive = sorted((x for x in alive if x.last >= block.first), key=lambda x: x.offset)
        for other in alive:
            if block.offset + block.size <= other.offset:
                break
            block.offset = max(block.offset, other.offset + -(-other.size // _CACHE_LINE) * _CACHE_LINE)
        alive.append(block)
        span = max(span, block.offset + block.size)
    return span


def _encode(recording: Recording) -> "array[int]":
    recording.start_building()
    words = array("q")
    for kernel, places in recording.calls:
        words.extend((kernel.address, len(places)))
        for block, offset in places:
            words.extend((block.base, block.offset + offset) if block else (_ZERO, offset))
    words.append(0)
    return words
