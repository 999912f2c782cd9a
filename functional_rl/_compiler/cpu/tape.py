"""The CPU's counterpart of a CUDA graph: kernel calls recorded once, and played without Python.

A tape is int64 words. A value is two of them, a base and an offset. Base 0 is zero, for integers. Base 1 is
scratch memory, and base 2 is scratch memory of a member's own thread. The tensors and the rows follow.

    call     the kernel's address, the number of its arguments, and a value for each
    copy     1, then values for the destination, the source and the number of bytes
    repeat   2, the number of rounds, whether they run in parallel, the number of rows, the body's length in
             words; for each row its base, a value for its stack, and its stride; then the body
    end      0
"""

import contextvars
import dataclasses
import functools
import itertools
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl._compiler.cpu import native, pace

Body = Callable[[list[Tensor]], None]

player = native.packaged("tape", ["const int64_t*", *["int64_t"] * 3])
_players: dict[str, native.Kernel] = {}
_ZERO, _SCRATCH, _MEMBERS_SCRATCH, _FIRST_TENSOR = range(4)
_END, _COPY, _REPEAT = range(3)
_CACHE_LINE = 64
_recording: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("recording", default=None)


class UnrecordableError(Exception):
    """The function does something other than call kernels on memory that a tape can name."""


def copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy contiguous tensors, in a way that a tape can record."""
    if recording := _recording.get():
        recording.note_copies(destinations, sources)
    else:
        _torch.copy_all(destinations, [x.detach() for x in sources])


def repeat(body: Body, stacks: list[Tensor], length: int, parallel: bool) -> None:
    """Call `body` on each row of the stacks, which must be contiguous. A tape records it once."""
    if recording := _recording.get():
        recording.note_repeat(body, stacks, length, parallel)
    else:
        for index in range(length):
            body([stack[index] for stack in stacks])


@dataclasses.dataclass(eq=False)
class _Block:
    """One allocation: the moments that first and last touch it, and where a tape finds it."""

    size: int
    first: int = -1
    last: int = -1
    is_written: bool = False
    base: int = _SCRATCH
    offset: int = 0


# A place in a block, or an integer.
_Value = tuple[_Block | None, int]


class _Call(NamedTuple):
    """Without a kernel, it is a copy."""

    kernel: native.Kernel | None
    values: list[_Value]


class _Repeat(NamedTuple):
    length: int
    parallel: bool
    rows: list[tuple[_Block, _Value, int]]
    body: "list[_Call | _Repeat]"


class Recording:
    """What `run(*examples)` would do. It may take views, and must return new tensors."""

    def __init__(self, run: _torch.FlatFn, examples: list[Tensor]) -> None:
        self.instructions: list[_Call | _Repeat] = []
        self.rows: list[_Block] = []
        # In the order of their first use.
        self.used: list[_Block] = []
        self._blocks: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()
        self._moment = 0
        self.given = [self._block(x) for x in examples]
        token = _recording.set(self)
        try:
            with native.listening(self._note_call), _torch.allowing_only_views(UnrecordableError):
                self.outputs = list(run(*examples))
        finally:
            _recording.reset(token)
        self.made = [self._block(x) for x in self.outputs]
        self._check()

    def kernels(self) -> Iterator[native.Kernel]:
        pending = list(self.instructions)
        while pending:
            if isinstance(instruction := pending.pop(), _Repeat):
                pending += instruction.body
            elif instruction.kernel:
                yield instruction.kernel

    def _block(self, tensor: Tensor) -> _Block:
        storage = tensor.untyped_storage()
        return self._blocks.setdefault(storage, _Block(storage.nbytes()))

    def _touch(self, tensor: Tensor, writes: bool) -> _Value:
        block = self._block(tensor)
        if block.first < 0:
            block.first = self._moment
            self.used.append(block)
        block.last = self._moment
        block.is_written |= writes
        return block, int(tensor.storage_offset()) * tensor.element_size()

    def _add(self, instruction: _Call | _Repeat) -> None:
        self.instructions.append(instruction)
        self._moment += 1

    def _note_call(self, kernel: native.Kernel, args: Sequence[Any]) -> None:
        values = [
            self._touch(x, not kind.startswith("const")) if isinstance(x, Tensor) else (None, x)
            for kind, x in zip(kernel.types, args, strict=True)
        ]
        self._add(_Call(kernel, values))

    def note_copies(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        for to, source in zip(destinations, sources, strict=True):
            self._add(_Call(None, [self._touch(to, True), self._touch(source, False), (None, to.nbytes)]))

    def note_repeat(self, body: Body, stacks: list[Tensor], length: int, parallel: bool) -> None:
        rows = [_torch.empty_on_cpu(tuple(x.shape[1:]), x.stride()[1:], x.dtype) for x in stacks]
        blocks = list(map(self._block, rows))
        self.rows += blocks
        starts = [self._touch(x, False) for x in stacks]
        strides = [x.stride(0) * x.element_size() for x in stacks]
        loop = _Repeat(length, parallel, list(zip(blocks, starts, strides, strict=True)), [])
        outside, start, older = self.instructions, self._moment, len(self.used)
        self._add(loop)
        self.instructions = loop.body
        body(rows)
        self.instructions = outside
        for stack, row in zip(stacks, blocks, strict=True):
            self._touch(stack, row.is_written)
        # Every round reads what came before the loop.
        for block in self.used[:older]:
            block.last = self._moment if block.last >= start else block.last
        for block in self.used[older:] if parallel else ():
            block.base = _MEMBERS_SCRATCH
        self._moment += 1

    def _check(self) -> None:
        given = {*self.given, *self.rows}
        for tensor, block in zip(self.outputs, self.made, strict=True):
            is_whole = tensor.is_contiguous() and tensor.nbytes == block.size
            if not is_whole or block in given or self.made.count(block) > 1:
                raise UnrecordableError("a result shares its memory")
        if any(block.size and not block.is_written and block not in given for block in self.used + self.made):
            raise UnrecordableError("a tensor was filled by something other than a kernel")


# A number, or a kernel that stands for its address.
Word = int | native.Kernel


@dataclasses.dataclass
class Tape:
    """Plays a recording. A round of a parallel loop stays on one thread, and so in that core's cache.

    `sizes` are the numbers of tensors and rows, and the bytes of each kind of scratch memory.
    """

    words: list[Word]
    sizes: list[int]
    overwritten: list[int]
    outputs: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    player: native.Kernel = player

    def __post_init__(self) -> None:
        self._pace = pace.Pace()

    @classmethod
    def of(cls, recording: Recording) -> "Tape":
        named = recording.given + recording.made + recording.rows
        for base, block in enumerate(named, _FIRST_TENSOR):
            block.base = base
        scratch = [
            _pack([x for x in recording.used if x.base == base]) for base in (_SCRATCH, _MEMBERS_SCRATCH)
        ]
        return cls(
            _encode(recording.instructions),
            [len(named) - len(recording.rows), len(recording.rows), *scratch],
            [i for i, block in enumerate(recording.given) if block.is_written],
            [(tuple(x.shape), x.stride(), x.dtype) for x in recording.outputs],
        )

    @functools.cached_property
    def _linked(self) -> "array[int]":
        """It waits for the C++ compiler, which has worked meanwhile."""
        return array("q", [x if isinstance(x, int) else x.address for x in self.words])

    def play(self, pointers: "array[int]", strides: "array[int]") -> "array[int]":
        """What the player calls a Play. The caller keeps the two arrays alive."""
        return array("q", [address(self._linked), *self.sizes, address(pointers), address(strides)])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = list(itertools.starmap(_torch.empty_on_cpu, self.outputs))
        pointers = array("q", map(Tensor.data_ptr, (*inputs, *outputs)))
        sequence = array("q", [address(play := self.play(pointers, pointers)), 1])
        self._pace.run(self.player.with_threads(address(sequence), 1, 1))
        del play
        torch.autograd.graph.increment_version([inputs[i] for i in self.overwritten])
        return outputs


def first_player(candidate: native.Kernel) -> native.Kernel:
    """Each stored tape brings a copy of the player, and each copy would start threads of its own."""
    return _players.setdefault("first", candidate)


def address(words: "array[int]") -> int:
    return words.buffer_info()[0]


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


def _encode(instructions: list[_Call | _Repeat]) -> list[Word]:
    words: list[Word] = []
    for x in instructions:
        if isinstance(x, _Repeat):
            body = _encode(x.body)
            rows = [word for row, stack, stride in x.rows for word in (row.base, *_words(stack), stride)]
            words += [_REPEAT, x.length, int(x.parallel), len(x.rows), len(body), *rows, *body]
        else:
            if x.kernel:
                x.kernel.library.start()
            words += [x.kernel, len(x.values)] if x.kernel else [_COPY]
            words += [word for value in x.values for word in _words(value)]
    return [*words, _END]


def _words(value: _Value) -> tuple[int, int]:
    block, offset = value
    return (block.base, block.offset + offset) if block else (_ZERO, offset)
