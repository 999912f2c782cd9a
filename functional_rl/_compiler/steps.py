"""The parts that a compiled program is run in. Each `reads` some places, and `makes` the memory of others."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl._compiler.aliases import contiguous_strides
from functional_rl._compiler.cpu import tape


@dataclass(eq=False)
class Place:
    """A tensor that passes from one step to another. All but closed-over ones are contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] = ()
    offset: int = 0

    def __post_init__(self) -> None:
        self.shape = tuple(self.shape)
        self.strides = self.strides or contiguous_strides(self.shape)

    def allocate(self) -> Tensor:
        if self.device.type == "cpu":
            return _torch.empty_on_cpu(self.shape, self.strides, self.dtype)
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


Memory = dict[Place, Tensor]


class View(NamedTuple):
    """A part of a place."""

    place: Place
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, memory: Memory) -> Tensor:
        whole = memory[self.place]
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


@dataclass
class Compiled:
    """A stretch without loops, as Inductor compiled it. It may overwrite what it reads."""

    run: _torch.FlatFn
    reads: list[Place]
    makes: list[Place]

    def __call__(self, memory: Memory) -> None:
        memory.update(zip(self.makes, self.run(*[memory[x] for x in self.reads]), strict=True))


@dataclass
class Copies:
    """Allocates `makes`, and then fills places from contiguous views."""

    moves: dict[Place, View]
    makes: list[Place]

    @property
    def reads(self) -> list[Place]:
        return _without([*self.moves, *(view.place for view in self.moves.values())], self.makes)

    def __call__(self, memory: Memory) -> None:
        memory.update({place: place.allocate() for place in self.makes})
        tape.copy([memory[place] for place in self.moves], [view.of(memory) for view in self.moves.values()])


@dataclass
class Repeat:
    """Runs `body` once for each row of some stacks, with each of the `rows` as a window onto its stack."""

    body: "Step"
    rows: dict[Place, View]
    length: int
    by_member: bool
    makes: tuple[()] = ()

    @property
    def reads(self) -> list[Place]:
        return _without([*self.body.reads, *(view.place for view in self.rows.values())], self.rows)

    def __call__(self, memory: Memory) -> None:
        def run_body(rows: list[Tensor]) -> None:
            self.body(memory | dict(zip(self.rows, rows, strict=True)))

        tape.repeat(run_body, [view.of(memory) for view in self.rows.values()], self.length, self.by_member)


@dataclass
class Block:
    """Steps in order. Only what it `makes` is needed afterwards."""

    steps: list["Step"]
    makes: list[Place]

    @property
    def reads(self) -> list[Place]:
        made = [place for step in self.steps for place in step.makes]
        return _without([place for step in self.steps for place in step.reads], made)

    def __call__(self, memory: Memory) -> None:
        for step in self.steps:
            step(memory)


Step = Compiled | Copies | Repeat | Block


def _without(places: Iterable[Place], others: Iterable[Place]) -> list[Place]:
    excluded = set(others)
    return [place for place in dict.fromkeys(places) if place not in excluded]


def taped(step: Step) -> Step:
    """The step as one tape, or else with each of its parts as one where it can be.

    A loop by member is worth having only as a tape, so it raises `UnrecordableError` if it cannot be one.
    """
    reads, makes = step.reads, list(step.makes)
    try:
        recording = tape.Recording(functools.partial(_run, step, reads), [place.blank() for place in reads])
    except tape.UnrecordableError:
        if isinstance(step, Block):
            return dataclasses.replace(step, steps=list(map(taped, step.steps)))
        if not isinstance(step, Repeat):
            return step
        if step.by_member:
            raise
        return dataclasses.replace(step, body=taped(step.body))
    return Compiled(tape.Tape.of(recording), reads, makes) if any(recording.kernels()) else step


def _run(step: Step, reads: list[Place], *tensors: Tensor) -> list[Tensor]:
    memory = dict(zip(reads, tensors, strict=True))
    step(memory)
    return [memory[place] for place in step.makes]
