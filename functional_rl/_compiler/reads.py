"""Notices the ways in which a traced function gets at a tensor's values without calling an operator.

The arguments have no values while they are traced. A tensor that the function closes over does, so
Python can read them, and the trace is then right only for those values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_rl._base import torch_transforms
from functional_rl._base.errors import InputError
from functional_rl._base.tracer.recording import Reads

_READ_WITHOUT_OPERATORS = {"tolist", "__repr__", "__dlpack__"}


class Watching(TorchFunctionMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads, kwargs, name = self.reads, kwargs or {}, getattr(func, "__name__", "")
        if name in ("numpy", "__array__"):
            raise InputError("jit cannot hand a tensor to NumPy; use torch's functions")
        if name == "__set__" and func.__self__.__name__ == "data":
            raise InputError("jit needs a pure function, but this one assigns to a tensor's .data")
        if name in _READ_WITHOUT_OPERATORS:
            reads.read |= reads.closed_over(args[0])
        if name == "one_hot" and not torch_transforms.active_transforms():
            args, kwargs = _with_checked_classes(*args, **kwargs), {}
        count = len(reads.made)
        result = func(*args, **kwargs)
        if len(reads.made) > count:
            # As in `torch.tensor([a, b])`, which copies the values of `a` and `b`.
            reads.read |= reads.closed_over(
                [x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)]
            )
        return result


def _with_checked_classes(input: Tensor, num_classes: int = -1) -> tuple[Tensor, int]:
    """Eager `one_hot` reads its classes to check them, and passes that over in a trace."""
    if num_classes < 0 or input.dtype != torch.int64:
        return input, num_classes
    classes = torch.arange(num_classes, device=input.device)
    return classes.index_select(0, input.flatten()).view(input.shape), num_classes
