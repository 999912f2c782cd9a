"""Who owns the tensors that a compiled program writes to: donation, and CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl.transforms.program import Program

Run = Callable[[list[Tensor]], list[Tensor]]
Record = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], None], list[Tensor]]]


def donating(program: Program) -> Run:
    """Let the program overwrite the state that it returned last. Any other state is copied first."""
    owned: list[Tensor | None] = [None] * len(program.examples)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        state = [x if x is mine else x.detach().clone() for x, mine in zip(tensors, owned, strict=False)]
        owned[:] = state
        return program.run(state + tensors[len(state) :])

    return run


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
        _torch.copy_all([self.buffers[i] for i in incoming], [tensors[i] for i in incoming])
        self.replay()
        if self.donated:
            return list(self.lent)  # type: ignore[arg-type]
        changed = [x for x, i in zip(self.outputs, self.unchanged, strict=True) if i is None]
        copies = [torch.empty_like(x) for x in changed]
        _torch.copy_all(copies, changed)
        fresh = iter(copies)
        return [next(fresh) if i is None else tensors[i] for i in self.unchanged]
