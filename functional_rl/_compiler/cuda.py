"""A program on a GPU: Inductor's settings, and one CUDA graph over fixed buffers."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from functional_rl import _torch

if TYPE_CHECKING:
    from functional_rl._compiler.program import Program

Record = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], None], list[Tensor]]]

OPTIONS: dict[str, Any] = {
    # It folds int64 arithmetic, such as a key's counter, into index arithmetic, which Triton does in int32.
    "constant_and_index_propagation": False,
    # Made-up inputs index out of range, and are as large as a replay.
    "triton.autotune_at_compile_time": False,
    # A block size that is chosen by timing changes the order of a sum from one process to the next.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "autotune_local_cache": False,
}


def identity(device: torch.device) -> object:
    """What generated code depends on, besides its graph."""
    return device.type == "cuda" and (torch.cuda.get_device_name(device), torch.version.cuda)


def record_graph(call: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
    """Capture `call`. Return the replay, and the tensors that each replay overwrites."""
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call, unused-ignore]
    graph = torch.cuda.CUDAGraph()
    with deterministic_cudnn():
        # Kernels load themselves on first use, which a capture does not allow.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            call()
        torch.cuda.current_stream().wait_stream(side)
        # Another thread, such as an overlapped run's collector, may use the GPU meanwhile.
        with (
            without_garbage_collection(),
            torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
        ):
            outputs = call()
    return graph.replay, outputs


@contextlib.contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """A graph keeps the algorithms that it was captured with, so the user's settings return afterwards."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Freeing an older graph in the middle of a capture would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """Work on fixed buffers. The first call does it and then records it, and later calls replay that."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        self._work, self._device = work, device
        self._replay: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._replay:
            return self._replay()
        with torch.cuda.device(self._device), _torch.without_autocast():
            self._replay, _ = record_graph(self._work)


class Replayed:
    """A program as one recorded graph over fixed buffers, which callers never see change unasked."""

    def __init__(
        self, program: "Program", examples: list[Tensor], constants: list[Tensor], record: Record
    ) -> None:
        # A recording holds addresses only, so the constants and kernels must outlive it.
        self.program, self.constants = program, constants
        self.reads = [i for i in program.reads if program.donated <= i < len(examples)]
        self.buffers = [x.detach().clone() for x in examples]
        self.replay, self.outputs = record(lambda: program.run(self.buffers + constants))
        position = {id(x): i for i, x in enumerate(self.buffers)}
        self.unchanged = [position.get(id(x)) for x in self.outputs]
        # Views of the state buffers, as the caller holds them.
        self.lent: list[Tensor | None] = [None] * program.donated

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        foreign = [i for i, view in enumerate(self.lent) if tensors[i] is not view]
        for i in foreign:
            view = self.lent[i]
            if view is not None:
                # That state was not given back, so it moves out before its buffer is reused.
                view.set_(view.clone())  # type: ignore[call-overload, unused-ignore]
            self.lent[i] = self.buffers[i].detach()
        incoming = foreign + self.reads
        _torch.copy_all([self.buffers[i] for i in incoming], [tensors[i].detach() for i in incoming])
        self.replay()
        if self.lent:
            return list(self.lent)  # type: ignore[arg-type]
        changed = [x for x, i in zip(self.outputs, self.unchanged, strict=True) if i is None]
        copies = [torch.empty_like(x) for x in changed]
        _torch.copy_all(copies, changed)
        fresh = iter(copies)
        return [next(fresh) if i is None else tensors[i] for i in self.unchanged]
