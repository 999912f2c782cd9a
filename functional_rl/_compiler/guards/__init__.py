"""Notices when a Python value that a traced function depends on has changed since the trace.

`search` finds the values that the function can reach, and `surroundings` those that it reads from the
environment or from files. Tensors are read by reference, so only replacing one, or its memory, counts as a
change. `check_jit` finds what both miss.
"""

import enum
import functools
import operator
import types

import numpy as np
import torch

from functional_rl._compiler.guards.search import Snapshot, within_reach
from functional_rl._compiler.guards.values import MISSING, SCALARS, Guard, Items, Memory, Read, same
from functional_rl._compiler.origins import is_users

__all__ = [
    "Guard",
    "bits",
    "broken",
    "hold",
    "is_users",
    "may_return",
    "on_memory",
    "on_values",
    "settled",
    "snapshot",
]

_FLAGS = (*SCALARS, type(None), enum.Enum, np.generic, types.FunctionType, types.BuiltinFunctionType)
_LONGEST_FLAG = 4096
# Fewer guards are quicker to check one by one.
_FEWEST_MERGED = 12
# What our readers make anew at each call: lengths, addresses, bytes, members, keys and shapes.
_MEASURES = (int, bytes, frozenset, tuple)


def snapshot(*roots: object) -> Snapshot:
    """Record every value within reach of `roots`."""
    return within_reach(*roots).found


def settled(before: Snapshot, after: Snapshot) -> list[Guard]:
    """Keep what tracing left alone or made: a counter that the function bumps is not an input of it."""
    kept = []
    for place, new in after.items():
        old = before.get(place)
        if old is not None and same(old.value, new.value):
            kept.append(new)
        elif old is None or old.value is MISSING or old.value is None:
            kept.append(_unless_removed(new, old.value if old else MISSING))
        elif isinstance(old.value, Items) and isinstance(new.value, Items):
            kept.append(_on_untouched_items(old.value, new))
    return _merged(kept)


def _unless_removed(made: Guard, nothing: object) -> Guard:
    """What the function made for itself, as by `setdefault`, it would make again."""
    return made._replace(read=lambda: made.value if (now := made.read()) is nothing else now)


def _on_untouched_items(before: Items, after: Guard) -> Guard:
    untouched = list(map(same, before, after.value))

    def read() -> Items:
        return Items(item for item, counts in zip(after.read(), untouched, strict=False) if counts)

    return Guard(read, read(), after.name)


def _merged(guards: list[Guard]) -> list[Guard]:
    """One guard for many, whose usual case runs no Python for each of them."""
    if len(guards) < _FEWEST_MERGED:
        return guards
    objects, measures, others = [], [], []
    for guard in guards:
        if guard.read() is guard.value:
            objects.append(guard)
        elif type(guard.value) in _MEASURES:
            measures.append(guard)
        else:
            others.append(guard)
    parts = (*objects, *measures)
    object_reads, object_values = [x.read for x in objects], [x.value for x in objects]
    measure_reads, measure_values = [x.read for x in measures], [x.value for x in measures]

    def all_hold() -> bool:
        are_identical = all(map(operator.is_, map(operator.call, object_reads), object_values))
        return (are_identical or hold(objects)) and list(map(operator.call, measure_reads)) == measure_values

    return [Guard(all_hold, True, "a value that it closes over", parts), *others]


def on_memory(x: torch.Tensor) -> list[Guard]:
    """For a tensor that compiled code reads where it lies."""
    reads: dict[str, Read] = {
        "the memory of a tensor": lambda: Memory(x.data_ptr(), x.shape, x.stride()),
        "whether a tensor requires a gradient": lambda: x.requires_grad and torch.is_grad_enabled(),
    }
    return [Guard(read, read(), name) for name, read in reads.items()]


def on_values(x: torch.Tensor) -> Guard:
    """For a tensor whose values a trace has frozen."""
    return Guard(functools.partial(bits, x), bits(x), "a tensor that it reads in Python or copies to the GPU")


def bits(x: torch.Tensor) -> bytes:
    flat = x.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def hold(guards: list[Guard]) -> bool:
    """Whether every value is as it was recorded."""
    for read, value, _, _ in guards:
        now = read()
        if now is not value and not same(now, value):
            return False
    return True


def broken(guards: list[Guard]) -> list[Guard]:
    return [part for guard in guards for part in guard.parts or [guard] if not hold([part])]


def may_return(guards: list[Guard]) -> bool:
    """Whether these values are like a flag's. Waiting for an object to come back would keep it in memory."""
    return all(_is_like_a_flag(guard.value) for guard in guards)


def _is_like_a_flag(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_like_a_flag, value))
    return len(value) <= _LONGEST_FLAG if isinstance(value, bytes) else isinstance(value, _FLAGS)
