"""Follows each NaN and infinity through a computation, back to the operator or the input that it came from.

So one that is discarded on the way, as by `torch.where`, is never blamed. This rests on private torch APIs.
"""

import bisect
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl._base import torch_internals
from functional_rl._base.tracer import places
from functional_rl._base.tracer.shapes import Keywords, Operator, found
from functional_rl.tree import Tree

aten = torch.ops.aten
_UNWRITTEN = (aten.empty_like, aten.new_empty, aten.new_empty_strided)


class Origin(NamedTuple):
    """Of several, the least is blamed. One that `is_meant` is a constant, such as the -inf of a mask."""

    is_meant: bool
    moment: int
    cause: str


class _Operand(NamedTuple):
    """An argument that is not finite at the elements `where`. A constant has no origin."""

    where: Tensor
    has_nan: bool
    origin: Origin | None


def is_finite(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex()) or bool(x.isfinite().all())


def kind_of(x: Tensor) -> str:
    return "NaN" if x.isnan().any() else "an infinity"


class Origins(torch_internals.TorchDispatchMode):
    """Knows where the values that are not finite came from, for the inputs and for all that `run` makes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        # Views share their memory's origin.
        self._origins: dict[torch.UntypedStorage, Origin] = {}
        # For each operator so far, the number of autograd's next node, and the user's line.
        self._node_numbers: list[int] = []
        self._lines: list[str | None] = []

    def note_input(self, x: Tensor, cause: str, *, is_meant: bool) -> None:
        self._origins[x.untyped_storage()] = Origin(is_meant, -1, cause)

    def of(self, x: Tensor) -> Origin | None:
        return self._origins.get(x.untyped_storage())

    def run(self, fn: Callable[..., Tree], args: Sequence[Tree]) -> Tree:
        self._outermost = sys._getframe()
        # A GPU's backward pass would otherwise run on another thread.
        with self, torch.autograd.set_multithreading_enabled(False):
            return fn(*args)

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        self._node_numbers.append(torch.autograd._get_sequence_nr())
        self._lines.append(places.line_inside(self._outermost))
        if op.is_view or op.overloadpacket in _UNWRITTEN or not found(Tensor, (args, kwargs)):
            return op(*args, **kwargs)
        # Before the operator, which may overwrite them.
        operands = self._operands(op, args, kwargs)
        result = op(*args, **kwargs)
        for x in found(Tensor, (result, torch_internals.written_arguments(op, args, kwargs))):
            if not is_finite(x):
                self._origins[x.untyped_storage()] = self._origin(op, operands, x)
        return result

    def _operands(self, op: Operator, args: Sequence[object], kwargs: Keywords) -> list[_Operand]:
        tensors = found(Tensor, (args, kwargs))
        origins = list(map(self.of, tensors))
        if op is aten.where.self:
            condition, chosen, otherwise = tensors
            tensors = [condition, chosen.where(condition, 0), otherwise.where(~condition, 0)]
        operands = [
            _Operand(~x.isfinite(), bool(x.isnan().any()), origin)
            for x, origin in zip(tensors, origins, strict=True)
            if not is_finite(x)
        ]
        constants = [x for x in found(float, (args, kwargs)) if not math.isfinite(x)]
        return operands + [_Operand(torch.tensor(True), math.isnan(x), None) for x in constants]

    def _origin(self, op: Operator, operands: list[_Operand], result: Tensor) -> Origin:
        has_nan = bool(result.isnan().any())
        if torch.Tag.pointwise in op.tags:
            faults = result.isnan() if has_nan else result.isinf()
            operands = [x for x in operands if (x.where & faults).any()]
        with_nan = [x for x in operands if x.has_nan]
        operands = with_nan if has_nan and with_nan else operands
        inherited = min((x.origin for x in operands if x.origin), default=None)
        if inherited and not inherited.is_meant:
            return inherited
        if not operands:
            return self._here(op, f"made {kind_of(result)} from finite inputs", is_meant=False)
        if has_nan and not with_nan:
            return self._here(op, "made NaN from an infinite input", is_meant=False)
        return inherited or self._here(op, f"was given {kind_of(result)} as a constant", is_meant=not has_nan)

    def _here(self, op: Operator, deed: str, *, is_meant: bool) -> Origin:
        name, line = str(op.overloadpacket), self._lines[-1]
        node = torch._C._current_autograd_node()
        if node is not None:
            name = f"{name}, in the backward pass ({node.name()}),"
            # Autograd numbers a node just before its forward operator runs.
            line = (
                line
                or self._lines[
                    bisect.bisect_right(self._node_numbers, node._sequence_nr(), hi=len(self._lines) - 1)
                ]
            )
        place = f"at {line}" if line else "in code that is all the library's"
        return Origin(is_meant, len(self._lines), f"{name} {deed}, {place}")
