"""Notices what a traced function does to tensors without leaving it in the trace.

The arguments have no values while they are traced. A tensor that the function closes over does, so
Python can read them, and the trace is then right only for those values.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_rl import _torch, tree
from functional_rl._compiler import purity
from functional_rl.errors import InputError

_READ_WITHOUT_OPERATORS = {"tolist", "__repr__", "__dlpack__"}


class Reads:
    """By id, the closed-over tensors whose values were `read`, and those `made` from Python's numbers."""

    def __init__(self) -> None:
        self.read: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}
        # The tracer works out one-number results of constants, and lets Python read those too.
        self.folded: dict[int, Tensor] = {}

    def closed_over(self, values: Any) -> dict[int, Tensor]:
        return {id(x): x for x in tree.leaves(values) if _torch.has_values(x) and id(x) not in self.made}


@contextlib.contextmanager
def watching() -> Iterator[Reads]:
    reads = Reads()
    with _Operators(reads), _Functions(reads):
        yield reads


class _Operators(_torch.TorchDispatchMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.reads = reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads, kwargs = self.reads, kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            reads.made[id(args[0])] = args[0]
        outside = reads.closed_over((args, kwargs))
        # The tracer would carry such a write out.
        if outside and reads.closed_over(_torch.written_arguments(func, args, kwargs)):
            raise InputError(purity.OUTSIDE_WRITE)
        result = func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            reads.read |= outside if all(map(_torch.has_values, _tensors(args))) else outside | reads.folded
        elif outside and any(x.numel() <= 1 for x in _tensors(result)):
            reads.folded |= outside
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree.leaves(values) if isinstance(x, Tensor)]


class _Functions(TorchFunctionMode):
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
        count = len(reads.made)
        result = func(*args, **kwargs)
        if len(reads.made) > count:
            # As in `torch.tensor([a, b])`, which copies the values of `a` and `b`.
            reads.read |= reads.closed_over(
                [x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)]
            )
        return result
