"""Who owns the tensors that a compiled program writes to: donation, and CUDA graphs."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl._compiler.cpu.tape import Run
from functional_rl._compiler.program import Program

Record = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], None], list[Tensor]]]


def donating(program: Program) -> Run:
    """Let the program overwrite the state that it returned last. Any other state is copied first."""
    owned: list[Tensor | None] = [None] * len(program.examples)
    memory: set[int] = set()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        state = tensors[: len(owned)]
        if not all(map(operator.is_, state, owned)):
            with torch.inference_mode(False):
                state = [x if x is mine else x.detach().clone() for x, mine in zip(state, owned, strict=True)]
            owned[:] = state
            memory.clear()
            memory.update(map(_address, state))
        # An argument that is part of the state would change while the program still reads it.
        return program.run(state + [x.clone() if _address(x) in memory else x for x in tensors[len(state) :]])

    return run


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    # With mixed dtypes torch would launch one kernel per tensor.
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        group = groups.setdefault(source.dtype, ([], []))
        group[0].append(destination)
        group[1].append(source)
    for group in groups.values():
        _torch.copy_all(*group)


def record_cuda_graph(call: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
    """Capture `call`. Return the replay, and the tensors that each replay overwrites."""
    # Kernels load and tune themselves on first use, which a capture does not allow.
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call, unused-ignore]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        outputs = call()
    return graph.replay, outputs


class Replayed:
    """A program as one recorded graph over fixed buffers, which callers never see change unasked."""

    def __init__(self, program: Program, examples: list[Tensor], record: Record, *, donate: bool) -> None:
        # A recording holds addresses only, so the program's constants and kernels must outlive it.
        self.program = program
        self.donated = len(program.examples) if donate else 0
        self.reads = [i for i in program.reads if i >= self.donated]
        self.buffers = [x.detach().clone() for x in examples]
        self.replay, self.outputs = record(lambda: program.run(list(self.buffers)))
        position = {id(x): i for i, x in enumerate(self.buffers)}
        self.unchanged = [position.get(id(x)) for x in self.outputs]
        # Views of the state buffers, as the caller holds them.
        self.lent: list[Tensor | None] = [None] * self.donated

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        foreign = [i for i, view in enumerate(self.lent) if tensors[i] is not view]
        for i in foreign:
            view = self.lent[i]
            if view is not None:
                # That state was not given back, so it moves out before its buffer is reused.
                view.set_(view.clone())  # type: ignore[call-overload, unused-ignore]
            self.lent[i] = self.buffers[i].detach()
        incoming = foreign + self.reads
        _copy([self.buffers[i] for i in incoming], [tensors[i] for i in incoming])
        self.replay()
        if self.donated:
            return list(self.lent)  # type: ignore[arg-type]
        changed = [x for x, i in zip(self.outputs, self.unchanged, strict=True) if i is None]
        copies = [torch.empty_like(x) for x in changed]
        _copy(copies, changed)
        fresh = iter(copies)
        return [next(fresh) if i is None else tensors[i] for i in self.unchanged]
