"""Pure functions that are bound to fixed buffers, which they overwrite, and are played in any order.

A call has nothing to flatten, check or allocate. On the CPU a sequence of them is one call into C++, in
which each thread takes whole members through all of it. On a GPU it is one CUDA graph.
"""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from functional_rl._compiler import calls, cuda, guards, program, tracing
from functional_rl._compiler.cpu import pace, stored, tape
from functional_rl._scan.layout import flatten
from functional_rl.tree import Tree

# Each routine, and how many times in a row to play it.
Runs = Sequence[tuple["Routine", int]]


class Routine:
    """Does `buffers = fn(buffers)` in place. All of them lead with the members, and `fn` takes any slice.

    A `name` vouches for everything that `fn` closes over, so that its tape is kept on disk under that name.
    """

    def __init__(
        self, fn: Callable[[Any], Any], buffers: Tree, name: object, announce: Callable[[Any], None]
    ) -> None:
        self.fn, self.buffers, self._announce = fn, buffers, announce
        self._tensors, self._layout = flatten(((buffers,), {}))
        self.device = self._tensors[0].device
        self._guards: list[Any] = []
        self._name = name if self.device.type == "cpu" else None
        self._by_member = self.device.type == "cpu" and program.fills_threads(len(self._tensors[0]))
        self._taped = stored.load(self._key()) if self._name else None
        if self._taped is None:
            self._compile()

    def _key(self) -> object:
        """One member's tape serves any number of members."""
        shapes = [(x.shape[self._by_member :], x.dtype) for x in self._tensors]
        return self._name, str(self._layout.spec), shapes, self._by_member, calls.ambient()

    def refresh(self) -> bool:
        """Compile again if a value that `fn` closes over has changed. Return whether one had."""
        if guards.hold(self._guards):
            return False
        self._compile()
        return True

    def _compile(self) -> None:
        with calls.compiling():
            program.get_ready(self.device)
            self._announce(self.fn)
            before = {} if self._name else guards.snapshot(self.fn)
            try:
                trace = self._build()
            except tape.UnrecordableError:
                self._by_member = False
                trace = self._build()
            if not self._name:
                self._guards = [*guards.settled(before, guards.snapshot(self.fn)), *trace.guards]
        self._is_unsaved = bool(self._name)
        vars(self).pop("play", None)
        vars(self).pop("graph", None)

    def _build(self) -> tracing.Trace:
        by_member = self._by_member
        examples = [x[:1] for x in self._tensors] if by_member else self._tensors
        trace = tracing.trace(tracing.Call(self.fn, examples, self._layout, self.device, True), None)
        constants = [x.detach().to(self.device) for x in trace.constants.values()]
        built = program.build(trace, constants, self.device, donate=True, alone=by_member)
        self.run = functools.partial(built.run, self._tensors + constants)
        self._taped = stored.Stored(built.whole, built.reads, constants) if built.whole else None
        return trace

    @property
    def members(self) -> int | None:
        """How many times its tape is played side by side, or None if it is no tape."""
        return self._taped and (len(self._tensors[0]) if self._by_member else 1)

    @functools.cached_property
    def play(self) -> "tuple[array[int], ...]":
        """What the tape's player takes, and the arrays that it points to."""
        assert self._taped
        played, reads, constants = self._taped
        if vars(self).pop("_is_unsaved", False):
            stored.save(self._key(), self._taped)
        tensors, strides = (
            self._tensors + constants,
            [x[0].nbytes for x in self._tensors] + [0] * len(constants),
        )
        arrays = array("q", [tensors[i].data_ptr() for i in reads]), array("q", [strides[i] for i in reads])
        return played.play(*arrays), *arrays

    @functools.cached_property
    def graph(self) -> Callable[[], None]:
        return cuda.Graph(self.run, self.device)


def sequence(runs: Runs) -> Callable[[], None]:
    """What plays the routines in this order. It is valid until one of them is compiled again."""
    if runs[0][0].device.type == "cuda":
        return _on_a_gpu(runs)
    parts = [
        _Tapes(list(group), members)
        if members
        else functools.partial(_in_turn, [(x.run, n) for x, n in group])
        for members, group in itertools.groupby(runs, lambda run: run[0].members)
    ]
    return parts[0] if len(parts) == 1 else functools.partial(_in_turn, [(part, 1) for part in parts])


def _in_turn(calls: Sequence[tuple[Callable[[], Any], int]]) -> None:
    for call, count in calls:
        for _ in range(count):
            call()


class _Tapes:
    def __init__(self, runs: Runs, members: int) -> None:
        self._kept = [(routine, routine.play) for routine, _ in runs]
        self._words = array(
            "q", [x for routine, count in runs for x in (tape.address(routine.play[0]), count)]
        )
        assert runs[0][0]._taped
        self._work = runs[0][0]._taped.tape.work(self._words, members, beside_torch=False)
        self._pace = pace.Pace()

    def __call__(self) -> None:
        self._pace.run(self._work)


def _on_a_gpu(runs: Runs) -> Callable[[], None]:
    """A sequence that comes only once or twice is not worth a graph of its own."""
    parts = functools.partial(_in_turn, [(routine.graph, count) for routine, count in runs])
    whole = cuda.Graph(functools.partial(_in_turn, [(x.run, n) for x, n in runs]), runs[0][0].device)
    forms: Iterator[Callable[[], None]] = itertools.chain([parts, parts], itertools.repeat(whole))
    return lambda: next(forms)()
