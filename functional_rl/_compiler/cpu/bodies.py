"""`Body`: a group of loops as one list of distinct operations, which no longer names any buffer or number.

So loops that differ only in those, such as the updates of two networks, get the same kernel.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch

from functional_rl._compiler.cpu.expressions import Buffer, Expression, Index, bits_of
from functional_rl._compiler.cpu.statements import Loop

# Other numbers are given to the kernel, so that changing one builds nothing.
_LARGEST_LITERAL, _LARGEST_LITERAL_STRIDE = 64, 1024


class Address(NamedTuple):
    """An offset, a step for each axis, and pairs of a value and its factor, by position in the body."""

    offset: int
    steps: tuple[int, ...]
    products: tuple[tuple[int, int], ...] = ()


class Operation(NamedTuple):
    """`args` are positions in the body. `detail` is a literal's value, or the position of an argument."""

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    detail: Any = None
    address: Address | None = None

    @property
    def inputs(self) -> list[int]:
        return (
            [*self.args, *(x for pair in self.address.products for x in pair)]
            if self.address
            else [*self.args]
        )


class Body(NamedTuple):
    """The stores come last. With `combine`, there is one, which `starts` afresh in a reduction."""

    shape: tuple[int, ...]
    operations: tuple[Operation, ...]
    # The dtype of each argument that is a pointer.
    pointers: tuple[torch.dtype | None, ...]
    combine: str | None
    starts: bool


# A place in some memory, in bytes, or a plain number.
Argument = tuple[Buffer | None, int]


def body_of(
    loops: Sequence[Loop], memory: dict[Buffer, Buffer], private: Container[Buffer]
) -> tuple[Body, list[Argument]]:
    """Nothing else reads the memories that are `private`, so they are not written."""
    writer = _Writer(len(loops[0].shape), memory)
    stores = {}
    for loop in loops:
        value, place = writer.value(loop.value), (memory[loop.out], loop.address)
        writer.written[place] = value
        if place[0] not in private:
            stores[place] = Operation(
                "store", loop.out.dtype, (value,), *writer.located(loop.out, loop.address)
            )
    shape, operations = _collapsed(loops[0].shape, [*writer.operations, *stores.values()])
    body = Body(shape, operations, tuple(writer.pointers), loops[0].combine, loops[0].base is None)
    return body, writer.arguments


class _Writer:
    def __init__(self, rank: int, memory: dict[Buffer, Buffer]) -> None:
        self.rank, self.memory = rank, memory
        self.operations: dict[Operation, int] = {}
        self.arguments: list[Argument] = []
        self.pointers: list[torch.dtype | None] = []
        self.written: dict[tuple[Buffer, Index], int] = {}
        self._values: dict[Expression, int] = {}
        self._arguments: dict[object, tuple[int, int]] = {}

    def value(self, x: Expression) -> int:
        while x.op == "same":
            x = x.args[0]
        if x not in self._values:
            self._values[x] = self._new_value(x)
        return self._values[x]

    def _new_value(self, x: Expression) -> int:
        if x.op == "constant":
            return self._number(x)
        if x.op == "load":
            if (written := self.written.get((self.memory.get(x.buffer, x.buffer), x.index))) is not None:
                return written
            return self._add(Operation("load", x.dtype, (), *self.located(x.buffer, x.index)))
        if x.op == "position":
            return self._add(Operation("position", x.dtype, address=self._address(x.index, x.index.offset)))
        args = [self.value(arg) for arg in x.args]
        if x.op == "checked":
            args.append(self._given(torch.int64, x.size))
        return self._add(Operation(x.op, x.dtype, tuple(args)))

    def _add(self, operation: Operation) -> int:
        return self.operations.setdefault(operation, len(self.operations))

    def _argument(
        self, key: object, argument: Argument, dtype: torch.dtype | None, offset: int = 0
    ) -> tuple[int, int]:
        if key not in self._arguments:
            self._arguments[key] = len(self.arguments), offset
            self.arguments.append(argument)
            self.pointers.append(dtype)
        return self._arguments[key]

    def _given(self, dtype: torch.dtype, word: int) -> int:
        return self._add(Operation("given", dtype, (), self._argument(word, (None, word), None)[0]))

    def _number(self, x: Expression) -> int:
        word = bits_of(x)
        is_literal = (
            word == 0 or x.number == 1 if x.dtype.is_floating_point else abs(word) <= _LARGEST_LITERAL
        )
        return self._literal(x.dtype, int(x.number)) if is_literal else self._given(x.dtype, word)

    def _literal(self, dtype: torch.dtype, number: int) -> int:
        return self._add(Operation("literal", dtype, (), number))

    def located(self, buffer: Buffer, index: Index) -> tuple[int, Address]:
        """The pointer to the first place that the body touches, and the address from there."""
        memory, dtype = self.memory.get(buffer, buffer), buffer.dtype
        pointer, start = self._argument(
            (memory, dtype), (memory, index.offset * dtype.itemsize), dtype, index.offset
        )
        return pointer, self._address(index, index.offset - start)

    def _address(self, index: Index, offset: int) -> Address:
        def factor(number: int) -> int:
            # A replay's strides follow its capacity.
            is_large = number > _LARGEST_LITERAL_STRIDE
            return self._given(torch.int64, number) if is_large else self._literal(torch.int64, number)

        products = tuple((self.value(x), factor(index.terms[x])) for x in index.looked_up)
        return Address(offset, tuple(index.terms.get(axis, 0) for axis in range(self.rank)), products)


def _collapsed(
    shape: Sequence[int], operations: list[Operation]
) -> tuple[tuple[int, ...], tuple[Operation, ...]]:
    """With one axis in place of neighbours that every address steps through as one."""
    steps = [x.address.steps for x in operations if x.address]
    ends = [
        axis
        for axis in range(len(shape))
        if axis + 1 == len(shape) or any(x[axis] != x[axis + 1] * shape[axis + 1] for x in steps)
    ]
    sizes = tuple(
        math.prod(shape[before + 1 : end + 1]) for before, end in zip([-1, *ends], ends, strict=False)
    )
    return sizes, tuple(
        x._replace(address=x.address._replace(steps=tuple(x.address.steps[end] for end in ends)))
        if x.address
        else x
        for x in operations
    )
