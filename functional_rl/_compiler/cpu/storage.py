"""Decides which buffers share memory, by one rule.

A statement may write to the memory of an old buffer only if no later statement reads that buffer, nothing
must hold it in the end, and the statement itself reads it at most at the very element that it is writing.
Anywhere else it gets new memory, and a copy moves the result into place.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from functional_rl._compiler.cpu.expressions import Buffer
from functional_rl._compiler.cpu.lowering import Lowered
from functional_rl._compiler.cpu.statements import Loop, Statement, TorchCall


class Copy(NamedTuple):
    """From one memory to another."""

    source: Buffer
    out: Buffer


class Stored(NamedTuple):
    """The `memory` of a buffer is named by the first buffer to have had it, such as an input."""

    steps: list[Statement | Copy]
    memory: dict[Buffer, Buffer]


def assign(lowered: Lowered) -> Stored:
    statements, inputs, _, results = lowered
    reads = {x: set(x.reads) for x in statements}
    homes = _homes(statements, results)
    readers = Counter(buffer for own in (*reads.values(), results.values()) for buffer in own)
    memory, holder = {x: x for x in inputs}, {x: x for x in inputs}
    steps: list[Statement | Copy] = []

    def is_free(place: Buffer, statement: Statement) -> bool:
        old = holder.get(place)
        return old is None or (not readers[old] and may_overwrite(statement, old, reads[statement]))

    for statement in _readers_first(statements, reads, homes):
        readers.subtract(reads[statement])
        base = statement.base if isinstance(statement, Loop) else None
        old = base and memory.setdefault(base, base)
        for out in statement.writes:
            # An input's memory takes only what is on its way to becoming that input's new value.
            is_ours = old is not None and (
                old is homes.get(out) or (old not in results and old not in inputs)
            )
            choices = [*([old] if old and is_ours else []), *([homes[out]] if out in homes else [])]
            memory[out] = next((x for x in choices if is_free(x, statement)), out)
            holder[memory[out]] = out
            if old and memory[out] is not old:
                steps.append(Copy(old, memory[out]))
        steps.append(statement)
    moves = {place: source for place, x in results.items() if (source := memory.get(x, x)) is not place}
    # As when a state swaps two of its tensors.
    saved = {source: Buffer(source.size, source.dtype) for source in moves.values() if source in moves}
    steps += [Copy(*pair) for pair in saved.items()]
    steps += [Copy(saved.get(source, source), place) for place, source in moves.items()]
    return Stored(steps, memory)


def may_overwrite(statement: Statement, old: Buffer, reads: set[Buffer]) -> bool:
    """Whether the statement's own reads of `old` are safe from its writes to the same memory."""
    if old not in reads:
        return True
    if not isinstance(statement, Loop):
        return False
    is_in_step = statement.fills and old.dtype == statement.out.dtype
    return all(is_in_step and x.index == statement.address for x in statement.loads if x.buffer is old)


def _homes(statements: list[Statement], results: dict[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """The input or output that each buffer, or what is made from it in place, ends up as."""
    homes = {x: place for place, x in reversed(results.items())}
    for statement in reversed(statements):
        if isinstance(statement, Loop) and statement.base and statement.out in homes:
            homes.setdefault(statement.base, homes[statement.out])
    return homes


def _readers_first(
    statements: list[Statement], reads: dict[Statement, set[Buffer]], homes: dict[Buffer, Buffer]
) -> list[Statement]:
    """A statement waits for the readers of what it would overwrite, unless they need its result."""
    writer = {out: i for i, x in enumerate(statements) for out in x.writes}
    readers: dict[Buffer, list[int]] = defaultdict(list)
    made_from: list[int] = []
    printed = 0
    for i, statement in enumerate(statements):
        # Sets of statements are the bits of an integer.
        needed = 1 << i
        for buffer in reads[statement]:
            readers[buffer].append(i)
            needed |= made_from[writer[buffer]] if buffer in writer else 0
        if isinstance(statement, TorchCall) and statement.is_print:
            # A print that moves forward takes the earlier ones along.
            needed = printed = needed | printed
        made_from.append(needed)
    order, done = [], 0
    for i, statement in enumerate(statements):
        base = statement.base if isinstance(statement, Loop) else None
        due = made_from[i]
        for old in [base] if base else [homes[x] for x in statement.writes if x in homes]:
            for reader in readers[old]:
                due |= 0 if made_from[reader] >> i & 1 else made_from[reader]
        pending, done = due & ~done, done | due
        is_own_turn, pending = pending >> i & 1, pending & ~(1 << i)
        while pending:
            order.append(statements[(pending & -pending).bit_length() - 1])
            pending &= pending - 1
        order += [statement] * is_own_turn
    return order
