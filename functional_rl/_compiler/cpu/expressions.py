"""What a loop computes for one element: an `Expression` of numbers, each at an `Index` of a `Buffer`."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.float32: "float",
    torch.float64: "double",
}
HALVES = (torch.float16, torch.bfloat16)
_COMPARISONS = {"eq", "ne", "lt", "le"}


def working(dtype: torch.dtype) -> torch.dtype:
    """Half precision is computed in float32, and rounded after each operator, as torch does."""
    return torch.float32 if dtype in HALVES else dtype


@dataclass(eq=False, slots=True)
class Buffer:
    """Numbers in a row. Until `storage.py` lets buffers share memory, one statement writes each, once."""

    size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Index:
    """An offset plus multiples of variables. Each is a loop's axis, by number, or a `checked` expression."""

    __slots__ = ("offset", "terms")

    def __init__(self, offset: int = 0, terms: Mapping[Any, int] | None = None) -> None:
        self.offset, self.terms = offset, terms or {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.offset, frozenset(self.terms.items())))

    @classmethod
    def of(cls, variable: "int | Expression") -> "Index":
        return cls(0, {variable: 1})

    @classmethod
    def total(cls, indices: Sequence["Index"], factors: Sequence[int], offset: int = 0) -> "Index":
        terms: dict[int | Expression, int] = {}
        for index, factor in zip(indices, factors, strict=True):
            offset += index.offset * factor
            for variable, own in index.terms.items():
                terms[variable] = terms.get(variable, 0) + own * factor
        return cls(offset, {variable: factor for variable, factor in terms.items() if factor})

    @property
    def looked_up(self) -> list["Expression"]:
        """The variables whose values come from a tensor."""
        return [x for x in self.terms if not isinstance(x, int)]

    def bounds(self, shape: Sequence[int]) -> tuple[int, int]:
        """Its least and greatest value in a loop of this shape."""
        low = high = self.offset
        for variable, factor in self.terms.items():
            reach = factor * ((shape[variable] if isinstance(variable, int) else variable.size) - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low, high


class Expression:
    """`op` is a primitive that `rendering.py` knows, applied to `args`. Four have more to them.

    A `constant` has a `number`, a `load` a `buffer` and an `index`, and a `position` is its `index` as a
    number. `checked` is its argument, and an error unless that is in `range(size)`.
    """

    __slots__ = ("args", "buffer", "dtype", "index", "number", "op", "size")
    number: float
    buffer: Buffer
    index: Index
    size: int

    def __init__(
        self, op: str, dtype: torch.dtype, args: Sequence["Expression"] = (), **more: object
    ) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        for name, value in more.items():
            setattr(self, name, value)

    def __add__(self, other: "Expression | float") -> "Expression":
        return apply("or" if self.dtype == torch.bool else "add", self, other)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return apply("and" if self.dtype == torch.bool else "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Expression | float") -> "Expression":
        return apply("sub", self, other)

    def __rsub__(self, other: "Expression | float") -> "Expression":
        return apply("sub", other, self)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return apply("div", self, other)

    def __rtruediv__(self, other: "Expression | float") -> "Expression":
        return apply("div", other, self)

    def __neg__(self) -> "Expression":
        return apply("neg", self)

    def __and__(self, other: "Expression | float") -> "Expression":
        return apply("and", self, other)

    def __or__(self, other: "Expression | float") -> "Expression":
        return apply("or", self, other)

    def __lt__(self, other: "Expression | float") -> "Expression":
        return apply("lt", self, other)

    def __le__(self, other: "Expression | float") -> "Expression":
        return apply("le", self, other)

    def __gt__(self, other: "Expression | float") -> "Expression":
        return apply("lt", other, self)

    def __ge__(self, other: "Expression | float") -> "Expression":
        return apply("le", other, self)


def constant(number: float, dtype: torch.dtype) -> Expression:
    """The number as torch would convert it."""
    if dtype in HALVES:
        number = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    elif dtype == torch.bool:
        number = bool(number)
    elif dtype.is_floating_point:
        number = float(number)
    else:
        bits, lowest = 8 * dtype.itemsize, torch.iinfo(dtype).min
        number = (int(number) - lowest) % (1 << bits) + lowest
    return Expression("constant", working(dtype), number=number)


def bits_of(x: Expression) -> int:
    """A constant as the 64-bit word that a kernel is given."""
    return int(struct.unpack("q", struct.pack("d", x.number))[0] if x.dtype.is_floating_point else x.number)


def apply(op: str, *args: Expression | float) -> Expression:
    """A primitive of arguments of one dtype, which Python's numbers take on."""
    dtype = next(x.dtype for x in args if isinstance(x, Expression))
    operands = [x if isinstance(x, Expression) else constant(x, dtype) for x in args]
    if dtype == torch.bool and op in ("lt", "le"):
        operands = [cast(x, torch.uint8) for x in operands]
    if dtype == torch.bool:
        op = {"max": "or", "min": "and", "invert": "not"}.get(op, op)
    return Expression(op, torch.bool if op in _COMPARISONS else dtype, operands)


def where(condition: Expression, *choices: Expression | float) -> Expression:
    picked = apply("where", *choices)
    return Expression("where", picked.dtype, [condition, *picked.args])


def cast(x: Expression, dtype: torch.dtype) -> Expression:
    if x.dtype == dtype:
        return x
    if dtype in HALVES:
        return Expression(f"to_{C_TYPES[dtype]}", torch.float32, [cast(x, torch.float32)])
    if dtype == torch.bool:
        return apply("ne", x, 0)
    if x.dtype == torch.bool:
        return where(x, constant(1, dtype), 0)
    # Torch takes a real number to a small integer by way of a large one.
    via = cast(x, torch.int64) if x.dtype.is_floating_point and dtype.itemsize < 4 else x
    return Expression("cast", dtype, [via])


def load(buffer: Buffer, index: Index) -> Expression:
    return Expression("load", working(buffer.dtype), buffer=buffer, index=index)


def position(index: Index) -> Expression:
    return Expression("position", torch.int64, index=index)


def checked(x: Expression, size: int, *, from_end: bool = False) -> Index:
    """A tensor's element as an index. With `from_end`, a negative one counts from the end."""
    x = cast(x, torch.int64)
    return Index.of(
        Expression("checked", torch.int64, [where(x < 0, x + size, x) if from_end else x], size=size)
    )


def parts(*roots: Expression) -> Iterator[Expression]:
    """Each expression within the roots once, those in indices included."""
    seen, pending = set(), list(roots)
    while pending:
        x = pending.pop()
        if x not in seen:
            seen.add(x)
            yield x
            pending += x.index.looked_up if x.op in ("load", "position") else x.args


class Substitution:
    """Copies expressions, with an index in place of each axis."""

    def __init__(self, axes: Sequence[Index]) -> None:
        self._axes = axes
        self._copies: dict[Expression, Expression] = {}
        self.loads: list[Expression] = []

    def index(self, index: Index) -> Index:
        variables = [self._axes[x] if isinstance(x, int) else Index.of(self.of(x)) for x in index.terms]
        return Index.total(variables, list(index.terms.values()), index.offset)

    def of(self, x: Expression) -> Expression:
        if x.op == "constant":
            return x
        if x not in self._copies:
            copy = self._copies[x] = Expression(x.op, x.dtype, [self.of(arg) for arg in x.args])
            if x.op == "checked":
                copy.size = x.size
            elif x.op in ("load", "position"):
                copy.index = self.index(x.index)
            if x.op == "load":
                copy.buffer = x.buffer
                self.loads.append(copy)
        return self._copies[x]
