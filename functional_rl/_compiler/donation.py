"""Which state a donating program may overwrite, where no CUDA graph owns the buffers."""

import operator

import torch
from torch import Tensor

from functional_rl._compiler.program import Program, Run


def donating(program: Program, constants: list[Tensor]) -> Run:
    """Let the program overwrite the state that it returned last. Any other state is copied first."""
    owned: list[Tensor | None] = [None] * program.donated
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
        others = [x.clone() if _address(x) in memory else x for x in tensors[len(state) :]]
        return program.run(state + others + constants)

    return run


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
