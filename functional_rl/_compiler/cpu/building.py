"""`Builder`: writes the statements for an operator. Each makes a new buffer, and changes no other."""

import math
from collections.abc import Callable, Sequence

import torch

from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.aliases import contiguous_strides
from functional_rl._compiler.cpu.expressions import Buffer, Expression, Index, apply, cast, working
from functional_rl._compiler.cpu.statements import Loop, Statement, View

Element = Callable[[list[Index]], Expression]

# A reduction over this many elements or fewer is written out, and so fuses like any sum of terms.
_WRITTEN_OUT = 4
# A longer one is done in stages, which keeps rounding small and lets threads share it.
_LONGEST_STAGE, _BLOCK = 2048, 512


def form(shape: Sequence[int], dtype: torch.dtype) -> Form:
    return Form(tuple(shape), contiguous_strides(tuple(shape)), dtype, torch.device("cpu"))


def blank(like: Form) -> View:
    return View(Buffer(like.span, like.dtype), like.shape, like.strides)


def _axes(shape: Sequence[int], strides: Sequence[int] | None = None) -> tuple[tuple[int, ...], list[Index]]:
    """A loop's shape, with the axes in the order of the strides, and the index of each of the given axes."""
    order = [axis for axis, size in enumerate(shape) if size != 1]
    if strides:
        order.sort(key=lambda axis: -abs(strides[axis]))
    indices = [Index.of(order.index(axis)) if axis in order else Index() for axis in range(len(shape))]
    return tuple(shape[axis] for axis in order), indices


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        # The others have been written to, or were given.
        self._untouched: set[Buffer] = set()

    def empty(self, like: Form) -> View:
        view = blank(like)
        self._untouched.add(view.buffer)
        return view

    def map(self, like: Form, element: Element) -> View:
        """A new tensor, from a function of its indices."""
        return self.overwritten(self.empty(like), element)

    def copy(self, x: View, like: Form) -> View:
        """`x`, broadcast and converted, in the layout of `like`. A buffer never changes, so `x` may serve."""
        is_alike = (x.shape, x.dtype) == (like.shape, like.dtype) and x.has_strides(like.strides)
        return x if is_alike and x.is_whole else self.map(like, x.at)

    def contiguous(self, x: View) -> View:
        like = form(x.shape, x.dtype)
        return x if x.has_strides(like.strides) else self.copy(x, like)

    def overwritten(self, part: View, element: Element) -> View:
        """The same view of a buffer that differs from the old in this part."""
        if not part.size:
            return part
        shape, indices = _axes(part.shape, part.strides)
        out, fills = Buffer(part.buffer.size, part.dtype), part.is_whole
        base = None if fills or part.buffer in self._untouched else part.buffer
        value = self._converted(element(indices), out)
        self.statements.append(Loop(out, shape, part.address(indices), value, base, fills=fills))
        return View(out, part.shape, part.strides, part.offset)

    def scattered(
        self,
        x: View,
        shape: Sequence[int],
        place: Callable[[list[Index]], list[Index]],
        element: Element,
        combine: str | None = None,
    ) -> View:
        """`x` with an element put at each `place`, in order, for all indices of `shape`."""
        x = x if x.is_whole else self.copy(x, form(x.shape, x.dtype))
        if 0 in shape:
            return x
        shape, indices = _axes(shape)
        # Unlike `x.address`, this keeps the check of an index into an axis of size one.
        address = Index.total(place(indices), [stride or 1 for stride in x.strides])
        out = Buffer(x.buffer.size, x.dtype)
        self.statements.append(
            Loop(out, shape, address, self._converted(element(indices), out), x.buffer, combine)
        )
        return View(out, x.shape, x.strides)

    def reduced(self, x: View, axes: Sequence[int], combine: str) -> View:
        """The result keeps the axes, with size one. At least one element goes into each of its own."""
        axes = sorted((axis for axis in axes if x.shape[axis] != 1), key=lambda axis: x.strides[axis])
        count = math.prod(x.shape[axis] for axis in axes)
        if count > _LONGEST_STAGE and x.size:
            if len(axes) > 1:
                return self.reduced(self.reduced(x, axes[:-1], combine), axes[-1:], combine)
            return self._reduced_in_blocks(x, axes[0], combine)
        like = form([1 if axis in axes else size for axis, size in enumerate(x.shape)], working(x.dtype))
        if count <= _WRITTEN_OUT or not x.size:
            return self.map(like, lambda indices: _written_out(x, axes, combine, indices))
        out, (shape, indices) = blank(like), _axes(x.shape, x.strides)
        self.statements.append(Loop(out.buffer, shape, out.address(indices), x.at(indices), combine=combine))
        return out

    def _reduced_in_blocks(self, x: View, axis: int, combine: str) -> View:
        blocks, rest = divmod(x.shape[axis], _BLOCK)

        def part(first: int, count: int, length: int) -> View:
            shape, strides = list(x.shape), list(x.strides)
            shape[axis], strides[axis] = count, _BLOCK * x.strides[axis]
            offset = x.offset + first * strides[axis]
            split = View(x.buffer, (*shape, length), (*strides, x.strides[axis]), offset)
            totals = self.reduced(split, [len(shape)], combine)
            return View(totals.buffer, totals.shape[:-1], totals.strides[:-1])

        total = self.reduced(part(0, blocks, _BLOCK), [axis], combine)
        if not rest:
            return total
        last = part(blocks, 1, rest)
        return self.map(form(total.shape, total.dtype), lambda i: apply(combine, total.at(i), last.at(i)))

    @staticmethod
    def _converted(value: Expression, out: Buffer) -> Expression:
        is_rounded = value.op == "load" and value.buffer.dtype == out.dtype
        return value if is_rounded else cast(value, out.dtype)


def _written_out(x: View, axes: Sequence[int], combine: str, indices: list[Index]) -> Expression:
    if not axes:
        return x.at(indices)
    *inner, axis = axes
    total = None
    for place in range(x.shape[axis]):
        term = _written_out(x, inner, combine, [*indices[:axis], Index(place), *indices[axis + 1 :]])
        total = term if total is None else apply(combine, total, term)
    assert total
    return total
