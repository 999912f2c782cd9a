"""`Nest`: the order in which a body's axes are walked, and which of them vectors and threads share out."""

import math
from typing import NamedTuple

import torch

from functional_rl._compiler.cpu.bodies import Body

# With fewer elements times operations than this, a second thread costs more than it saves.
PARALLEL_FROM = 1 << 16
_FEWEST_LANES, _ENOUGH_TO_SHARE = 4, 32


class Nest(NamedTuple):
    """The last axis in `order` goes `lanes` at a time. `needs` has the axes that each operation uses."""

    order: list[int]
    lanes: int
    shared: int | None
    needs: list[frozenset[int]]
    reduced: list[int]


def nest_of(body: Body, widest: int) -> Nest:
    needs: list[frozenset[int]] = []
    for x in body.operations:
        own = (
            frozenset(axis for axis, step in enumerate(x.address.steps) if step) if x.address else frozenset()
        )
        needs.append(own.union(*(needs[i] for i in x.inputs)))
    axes, store = range(len(body.shape)), body.operations[-1].address
    assert store
    looked_up = frozenset().union(*(needs[value] for value, _ in store.products))
    # Positions that differ along these axes write different elements, so they may come in any order.
    free = [axis for axis in axes if store.steps[axis]]
    reduced = [axis for axis in axes if axis not in free] if body.combine and body.starts else []
    choices = [axis for axis in free if axis not in looked_up] + reduced
    order = [axis for axis in axes if axis not in reduced] + reduced
    lanes = 1
    if choices:
        _, _, inner, lanes = min(_cost(body, needs, axis, widest, axis in reduced) for axis in choices)
        order = [axis for axis in order if axis != inner] + [inner]
    shared = None
    if free and math.prod(body.shape) * len(body.operations) >= 4 * PARALLEL_FROM:
        shared = max(free, key=lambda axis: (min(body.shape[axis], _ENOUGH_TO_SHARE), -order.index(axis)))
    return Nest(order, lanes, shared, needs, reduced)


def _cost(
    body: Body, needs: list[frozenset[int]], axis: int, widest: int, is_reduced: bool
) -> tuple[float, int, int, int]:
    """Roughly the time for an element with this axis innermost, a tie-break, the axis, and its lanes."""
    size, varying = (
        body.shape[axis],
        [x for x, own in zip(body.operations, needs, strict=True) if axis in own],
    )
    arithmetic = [x for x in varying if x.dtype == torch.float32 and x.op not in ("load", "store", "cast")]
    is_copy = all(x.dtype == torch.float32 and x.address and x.address.steps[axis] == 1 for x in varying)
    is_real = body.operations[-1].dtype == torch.float32
    gains = (arithmetic or is_copy or (body.combine and is_real)) and (is_real or not is_reduced)
    lanes = min(widest, 1 << size.bit_length() - 1) if gains and size >= _FEWEST_LANES else 1
    share = (size // lanes + size % lanes) / size
    scattered = sum(
        bool(x.address.steps[axis] != 1 or any(axis in needs[value] for value, _ in x.address.products))
        for x in varying
        if x.address and x.op != "position" and not (is_reduced and x.op == "store")
    )
    overhead = (2 + 2 * is_reduced * lanes.bit_length()) / size
    return len(body.operations) * share + 1.5 * scattered + overhead, -axis, axis, lanes
