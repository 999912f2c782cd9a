"""Computes a buffer where it is used, so that it need not be stored."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from functional_rl._compiler.cpu.expressions import Buffer, Expression, Index, Substitution, parts
from functional_rl._compiler.cpu.statements import Loop, Product, Statement, TorchCall, View

# They cost nothing to repeat.
_FREE = {"constant", "load", "position"}
# Operations in one loop. It bounds the depth of an expression, and the time that a kernel takes to build.
_MOST_INLINED = 96
_ACTIVATIONS, _SLOPES = ("relu", "tanh"), ("relu_slope", "tanh_slope")


def fused(statements: list[Statement], wanted: Iterable[Buffer]) -> list[Statement]:
    """Fewer statements that leave the same numbers in the wanted buffers."""
    wanted = set(wanted)
    return _inlined(_finished_in_products(_needed(statements, wanted), wanted), wanted)


def _needed(statements: list[Statement], wanted: set[Buffer]) -> list[Statement]:
    live, kept = set(wanted), []
    for statement in reversed(statements):
        is_check = isinstance(statement, TorchCall) and not statement.outputs
        if is_check or not live.isdisjoint(statement.writes):
            if isinstance(statement, TorchCall):
                statement.outputs = [x if x and x.buffer in live else None for x in statement.outputs]
            live.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


def _finished_in_products(statements: list[Statement], wanted: set[Buffer]) -> list[Statement]:
    """Let a product add its bias and apply its activation, or that one's slope, with its sums at hand."""
    readers = Counter(itertools.chain(wanted, *(x.reads for x in statements)))
    products: dict[Buffer, Product] = {}
    kept: dict[Statement, None] = {}
    for statement in statements:
        if isinstance(statement, Loop) and (product := _finishing(statement, products, readers)):
            # It moves here, where all that it now reads has been written.
            del kept[product]
            statement = product
        if isinstance(statement, Product) and statement.out.dtype == torch.float32:
            products[statement.out.buffer] = statement
        kept[statement] = None
    return list(kept)


def _finishing(loop: Loop, products: dict[Buffer, Product], readers: Counter[Buffer]) -> Product | None:
    """The product that has taken over the loop's work, if one can."""
    op, args = loop.value.op, loop.value.args
    if not loop.fills or not args or any(x.op != "load" or x.buffer.dtype != torch.float32 for x in args):
        return None
    own, *others = args
    product = products.get(own.buffer)
    if not product or product.finish or readers[own.buffer] > 1 or own.index != loop.address:
        return None
    if (loop.out.size, loop.out.dtype) != (own.buffer.size, torch.float32):
        return None
    other = _as_matrices(others[0], loop, product.out) if len(others) == 1 else None
    if op == "add" and other and not product.bias and other.has_strides((other.strides[0], 0, 1)):
        product.bias = other
    elif op in _SLOPES and other and other.has_strides(product.out.strides):
        product.finish, product.activated = op, other
    elif op in _ACTIVATIONS:
        product.finish = op
    else:
        return None
    product.out = View(loop.out, product.out.shape, product.out.strides)
    return product


def _as_matrices(x: Expression, loop: Loop, out: View) -> View | None:
    """What the loop loads, as a view with the shape of the matrices that it fills."""
    axes = [axis for axis, size in enumerate(out.shape) if size > 1]
    whole = Index.total([Index.of(i) for i in range(len(axes))], [out.strides[axis] for axis in axes])
    place = (
        None
        if x.index.looked_up
        else _position_in(loop, [x.index], whole, [out.shape[axis] for axis in axes])
    )
    if place is None:
        return None
    index = Substitution(place).index(x.index)
    strides = tuple(index.terms.get(axes.index(axis), 0) if axis in axes else 0 for axis in range(3))
    return View(x.buffer, out.shape, strides, index.offset)


def _position_in(
    loop: Loop, indices: list[Index], address: Index, shape: Sequence[int]
) -> list[Index] | None:
    """The value of each axis at which the loop writes `address`, an index in another loop of this `shape`.

    Neighbouring axes that all the loop's `indices` treat as one share a value: the last has it, and the
    others are 0. It is None where a value would need a division.
    """
    place, rest = [Index() for _ in loop.shape], address
    size = 1
    for axis, length in enumerate(loop.shape):
        size *= length
        if axis + 1 < len(loop.shape) and all(
            x.terms.get(axis, 0) == x.terms.get(axis + 1, 0) * loop.shape[axis + 1] for x in indices
        ):
            continue
        stride = loop.address.terms[axis]
        steps = {
            variable: int(math.copysign(abs(factor) // stride, factor))
            for variable, factor in rest.terms.items()
        }
        place[axis] = Index(
            rest.offset // stride, {variable: step for variable, step in steps.items() if step}
        )
        low, high = place[axis].bounds(shape)
        if low < 0 or high >= size:
            return None
        rest, size = Index.total([rest, place[axis]], [1, -stride]), 1
    return place if rest == Index() else None


def _inlined(statements: list[Statement], wanted: set[Buffer]) -> list[Statement]:
    """It goes backwards, so that all the uses of a buffer are known when its turn comes."""
    overwritten = {x.base for x in statements if isinstance(x, Loop) and x.base}
    stored = set(wanted)
    uses: dict[Buffer, dict[tuple[Loop, Index], list[Expression]]] = defaultdict(dict)
    inlined: Counter[Loop] = Counter()
    kept: list[Statement] = []

    def note(loop: Loop, loads: list[Expression]) -> None:
        for x in loads:
            uses[x.buffer].setdefault((loop, x.index), []).append(x)

    for statement in reversed(statements):
        if not isinstance(statement, Loop):
            stored.update(statement.reads)
            kept.append(statement)
            continue
        own = uses[statement.out]
        is_short = all(inlined[user] < _MOST_INLINED for user, _ in own)
        places = _places(statement, own, statement.out in stored, overwritten) if is_short else None
        if places is None or statement.out in stored:
            note(statement, statement.loads)
            stored.update([statement.base] if statement.base else [])
            kept.append(statement)
        for ((user, _), loads), place in zip(own.items(), places or (), strict=False):
            substitution = Substitution(place)
            value = substitution.of(statement.value)
            for x in loads:
                x.op, x.args = "same", [value]
            inlined[user] += max(1, sum(x.op not in _FREE for x in parts(statement.value)))
            note(user, substitution.loads)
    return kept[::-1]


def _places(
    loop: Loop, uses: Iterable[tuple[Loop, Index]], is_stored: bool, overwritten: set[Buffer]
) -> list[list[Index]] | None:
    """For each use, the position in the loop whose value it wants. None if the loop is better kept."""
    if not loop.fills:
        return None
    own, uses = list(parts(loop.value)), list(uses)
    loads = [x for x in own if x.op == "load"]
    cost = sum(x.op not in _FREE for x in own)
    # A late read of a buffer would keep the statement that changes it from working in place.
    if (is_stored and (cost or loads)) or any(x.buffer in overwritten for x in loads):
        return None
    if cost and (
        sum(math.prod(user.shape) for user, _ in uses) > loop.out.size or (len(uses) > 1 and cost > 2)
    ):
        return None
    # An index from a tensor is checked as part of the load that uses it.
    if any(address.looked_up for _, address in uses):
        return None
    indices = [x.index for x in own if x.op in ("load", "position")]
    places = [_position_in(loop, indices, address, user.shape) for user, address in uses]
    return None if any(place is None for place in places) else places  # type: ignore[return-value]
