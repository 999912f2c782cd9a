"""`StagePlayer`: joins neighbouring compiled stages, and plays stages in any order over one carry."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.training.carry import Carry
from functional_rl.transforms.in_place import InPlace

Stage = Callable[[Carry], Carry]
# The names of stages that are always played one after another.
Chain = tuple[str, ...]
# Chains, each with the number of times in a row that it is played.
Order = tuple[tuple[Chain, int], ...]

# The fields of the carry that each stage reads or writes. A name may go on with a number.
_USES = {
    "choose": ("state", "memory", "world", "clock", "keys", "choice"),
    "simulate": ("world", "clock", "choice", "outcome"),
    "record": ("memory", "tally", "reward_range", "clock", "choice", "outcome", "step"),
    "observe": ("state", "step"),
    "store": ("data", "clock", "step"),
    "sample": ("data", "clock", "keys", "drawn"),
    "update": ("state", "clock", "first_rates", "metric_sums", "drawn"),
    "reprioritize": ("data", "drawn"),
    "periodic": ("state", "data", "clock", "keys", "metric_sums"),
}
_HANDED_ON = ("choice", "outcome", "step", "drawn")
_KEPT_ORDERS = 32


class StagePlayer:
    """`chains` gives the carry that each one overwrites, and a name for its code if that may be kept on disk.

    A stage `in_python` changes the buffers itself, except that what it draws is copied in.
    """

    def __init__(
        self,
        stages: Mapping[str, Stage],
        chains: Mapping[Chain, tuple[Carry, object]],
        in_python: Collection[str],
        eagerly: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._groups = {chain: _cut(chain, in_python) for chain in chains}
        users = Counter(field for own in self._groups.values() for group in own for field in _fields(group))
        self._python: dict[str, Callable[[], object]] = {}
        compiled, names = {}, {}
        for chain, (carry, name) in chains.items():
            for group in self._groups[chain]:
                if group[0] in in_python:
                    play = _copy_in_batch if group == ("sample",) else _call
                    self._python[group[0]] = functools.partial(play, stages[group[0]], carry)
                    continue
                fields = [x for x in _fields(group) if x not in _HANDED_ON or users[x] > 1]
                joined = functools.partial(_in_turn, [stages[x] for x in group], fields)
                compiled["+".join(group)], names["+".join(group)] = (joined, _only(fields, carry)), name
        self._compiled = InPlace(compiled, names, eagerly)
        make = functools.partial(_player, self._groups, self._python, self._compiled)
        self.player = functools.lru_cache(_KEPT_ORDERS)(make)

    def refresh(self) -> None:
        """Catch up with Python values that the stages close over."""
        if self._compiled.refresh():
            self.player.cache_clear()


def _cut(chain: Chain, in_python: Collection[str]) -> list[Chain]:
    """Each stage in Python stands alone, and the others stay with their neighbours."""
    return [tuple(own) for _, own in itertools.groupby(chain, lambda name: name in in_python and name)]


def _fields(group: Chain) -> list[str]:
    return [field for field in Carry._fields if any(field in _USES[name.split()[0]] for name in group)]


def _only(fields: Collection[str], carry: Carry) -> Carry:
    return Carry._make(x if field in fields else () for field, x in zip(Carry._fields, carry, strict=True))


def _in_turn(stages: Sequence[Stage], fields: Collection[str], carry: Carry) -> Carry:
    for stage in stages:
        carry = stage(carry)
    return _only(fields, carry)


def _call(stage: Stage, carry: Carry) -> None:
    stage(carry)


def _copy_in_batch(sample: Stage, carry: Carry) -> None:
    drawn = sample(carry).drawn
    assert drawn and carry.drawn
    tree.map(_copy_in, carry.drawn.batch, drawn.batch)


def _copy_in(buffer: Tensor, value: Tensor) -> None:
    if buffer.shape != value.shape:
        raise InputError(
            f"a replay's batches must all have the same shapes, but {list(buffer.shape)} became "
            f"{list(value.shape)}"
        )
    buffer.copy_(value.detach())


def _player(
    groups: Mapping[Chain, list[Chain]],
    python: Mapping[str, Callable[[], object]],
    compiled: InPlace,
    order: Order,
) -> Callable[[], object]:
    turns: list[tuple[str, int]] = []
    for chain, count in order:
        names = ["+".join(group) for group in groups[chain]] if count else []
        turns += [(names[0], count)] if len(names) == 1 else [(name, 1) for name in names] * count
    calls: list[Callable[[], object]] = []
    for is_python, own in itertools.groupby(turns, lambda turn: turn[0] in python):
        if is_python:
            calls += [python[name] for name, count in own for _ in range(count)]
        else:
            calls.append(compiled.sequence(tuple(own)))
    return calls[0] if len(calls) == 1 else functools.partial(_each, calls)


def _each(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()
