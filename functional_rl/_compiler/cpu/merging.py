"""Joins loops of one shape into one kernel, such as Adam's three for a weight and its moments."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from functional_rl._compiler.cpu.expressions import Buffer, Index
from functional_rl._compiler.cpu.statements import Loop, Statement
from functional_rl._compiler.cpu.storage import Copy, Stored

# Loops this small are joined even if they share no memory, to save calls.
_SMALL = 32
_MOST_LOOPS = 16


class _Access(NamedTuple):
    memory: Buffer
    at: Index | None
    writes: bool


@dataclass(eq=False)
class Group:
    """Loops that run as one, or else a single step. Groups run in the order of their ranks."""

    steps: list[Statement | Copy]
    shape: tuple[int, ...] | None
    rank: tuple[int, ...]
    accesses: list[_Access] = field(default_factory=list)

    @property
    def memories(self) -> set[Buffer]:
        return {x.memory for x in self.accesses}


def merged(stored: Stored) -> list[Group]:
    groups: list[Group] = []
    alike: dict[tuple[int, ...] | None, list[Group]] = defaultdict(list)
    last_writer: dict[Buffer, Group] = {}
    readers: dict[Buffer, list[Group]] = defaultdict(list)
    for step in stored.steps:
        is_plain = isinstance(step, Loop) and not step.combine and not step.address.looked_up
        shape, accesses = step.shape if is_plain else None, _accesses(step, stored.memory)  # type: ignore[union-attr]
        earlier = [last_writer[x.memory] for x in accesses if x.memory in last_writer]
        earlier += [group for x in accesses if x.writes for group in readers[x.memory]]
        latest = max(earlier, key=lambda x: x.rank, default=None)
        group = None if shape is None else _joinable(alike[shape], latest, shape, accesses)
        if group is None:
            # Small loops come as early as they can, so that they do not stand between large ones.
            is_small = shape is not None and math.prod(shape) <= _SMALL
            rank = (*(latest.rank if latest else (-1,)), len(groups)) if is_small else (len(groups),)
            groups.append(group := Group([], shape, rank))
            alike[shape].append(group)
        group.steps.append(step)
        group.accesses += accesses
        for x in accesses:
            if x.writes:
                last_writer[x.memory], readers[x.memory] = group, []
            else:
                readers[x.memory].append(group)
    return sorted(groups, key=lambda x: x.rank)


def _accesses(step: Statement | Copy, memory: dict[Buffer, Buffer]) -> list[_Access]:
    if isinstance(step, Copy):
        return [_Access(step.source, None, False), _Access(step.out, None, True)]
    if isinstance(step, Loop):

        def access(buffer: Buffer, index: Index, writes: bool) -> _Access:
            own = memory.get(buffer, buffer)
            return _Access(own, index if own.dtype == buffer.dtype else None, writes)

        return [*(access(x.buffer, x.index, False) for x in step.loads), access(step.out, step.address, True)]
    reads = [_Access(memory.get(x, x), None, False) for x in step.reads]
    return reads + [_Access(memory[x], None, True) for x in step.writes]


def _joinable(
    groups: list[Group], latest: Group | None, shape: tuple[int, ...], accesses: list[_Access]
) -> Group | None:
    """The first group that a loop can join, which must not come before the `latest` that it depends on."""
    own, is_small = {x.memory for x in accesses}, math.prod(shape) <= _SMALL
    late = [x for x in groups if latest is None or x.rank >= latest.rank]
    for group in sorted(late, key=lambda x: x.rank):
        if len(group.steps) >= _MOST_LOOPS:
            continue
        if group is latest:
            if all(_can_interleave(a, b, shape) for a in accesses for b in group.accesses):
                return group
        elif is_small or any(x.size >= math.prod(shape) for x in own & group.memories):
            return group
    return None


def _can_interleave(a: _Access, b: _Access, shape: Sequence[int]) -> bool:
    """Whether two accesses meet, if at all, only at the same position of their loop."""
    if a.memory is not b.memory or not (a.writes or b.writes):
        return True
    if a.at is None or b.at is None:
        return False
    if a.at == b.at:
        return True
    if a.at.looked_up or b.at.looked_up:
        return False
    (a_low, a_high), (b_low, b_high) = a.at.bounds(shape), b.at.bounds(shape)
    step = math.gcd(*a.at.terms.values(), *b.at.terms.values())
    return a_high < b_low or b_high < a_low or bool(step and (a.at.offset - b.at.offset) % step)
