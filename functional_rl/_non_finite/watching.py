"""`finding_non_finite`: checks the result of each phase, and runs a faulty one again to find the cause."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from functional_rl import tree
from functional_rl._base import member_loops, torch_transforms
from functional_rl._base.errors import InputError
from functional_rl._base.rehearsals import is_rehearsing, rehearsing
from functional_rl._non_finite.origins import Origin, Origins, is_finite, kind_of
from functional_rl.tree import T, Tree

_member_numbers: contextvars.ContextVar[Sequence[int] | None] = contextvars.ContextVar(
    "member_numbers", default=None
)
# An infinity that is put into one of these on purpose, such as the best score so far, is no fault.
_OWN_VALUES = {"extras", "carry", "settings", "state"}
_OUTSIDE = {
    "batch": "it came from the batch, and so from the environment or the data set",
    "replay": "it came from the replay, and so from the environment",
    "obs": "it came from the environment",
}


class NonFiniteError(InputError):
    """A value became NaN or infinite. The message names the phase, the member and the cause."""


class Role(NamedTuple):
    """What a message calls a function, its `arguments`, and its `results` if those are a plain tuple."""

    name: str
    arguments: tuple[str, ...] = ("state", "batch")
    results: tuple[str, ...] = ()


@contextlib.contextmanager
def finding_non_finite(member_numbers: Sequence[int]) -> Iterator[None]:
    """Inside, a watched function raises `NonFiniteError` when its result has a new NaN or infinity.

    It sees only eager code in this thread, and knows the member only if the population is `sequential`.
    """
    token = _member_numbers.set(tuple(member_numbers))
    try:
        yield
    finally:
        _member_numbers.reset(token)


def watched(role: Role, fn: Callable[..., T]) -> Callable[..., T]:
    """One member's pure function, whose results are checked inside `finding_non_finite`."""

    def call(*args: Tree) -> T:
        result = fn(*args)
        if _is_looking() and _suspects(role, args, result):
            rounds = member_loops.rounds()
            _find_cause(role, fn, args, rounds[0].position if rounds else None)
        return result

    return call


def watched_by_member(role: Role, fn: Callable[..., T]) -> Callable[..., T]:
    """As `watched`, for a function whose arguments and results all lead with the members."""

    def call(*args: Tree) -> T:
        result = fn(*args)
        if _is_looking() and _suspects(role, args, result):
            for position in range(tree.leading_size(args, "the arguments")):
                _find_cause(role, fn, tree.take(args, slice(position, position + 1)), position)
        return result

    return call


def watched_phase(phase: Callable[..., T]) -> Callable[..., T]:
    """As `watched`, under the name of the user's function, or of the library's function that made it."""
    if not _is_looking():
        return phase
    fn = phase
    while isinstance(fn, functools.partial):
        fn = fn.func
    path = getattr(fn, "__qualname__", type(fn).__name__).split(".")
    is_ours = str(getattr(fn, "__module__", "")).startswith("functional_rl.")
    return watched(Role(f"the phase {path[0] if is_ours else path[-1]}"), phase)


def _is_looking() -> bool:
    """Under a transform the values cannot be read, and the function around it is checked instead."""
    return (
        _member_numbers.get() is not None and not is_rehearsing() and not torch_transforms.inside_transform()
    )


def _tensors(value: Tree) -> dict[str, Tensor]:
    return {name: x for name, x in tree.named_leaves(value).items() if isinstance(x, Tensor)}


def _suspects(role: Role, args: Sequence[Tree], result: Tree) -> dict[str, Tensor]:
    """The results that are not finite, apart from arguments that are only handed on."""
    given = {x.untyped_storage() for x in tree.leaves(args) if isinstance(x, Tensor)}
    named = dict(zip(role.results, result, strict=False)) if role.results else result
    return {
        name: x
        for name, x in _tensors(named).items()
        if x.untyped_storage() not in given and not is_finite(x)
    }


def _find_cause(role: Role, fn: Callable[..., Tree], args: Sequence[Tree], position: int | None) -> None:
    """Raise, unless all that is not finite is meant to be."""
    origins = Origins()
    # Copies, because tensors that share memory would share one origin.
    args = tree.map(lambda x: x.clone() if isinstance(x, Tensor) and not is_finite(x) else x, args)
    for argument, value in zip(role.arguments, args, strict=False):
        source = _OUTSIDE.get(argument, "it was there before")
        for name, x in _tensors({argument: value}).items():
            if not is_finite(x):
                origins.note_input(x, f"{source} ({name} is not finite)", is_meant=argument not in _OUTSIDE)
    with rehearsing():
        result = origins.run(fn, args)
    faults = []
    for name, x in _suspects(role, args, result).items():
        origin = origins.of(x) or Origin(True, 0, "it is a constant")
        if not origin.is_meant or x.isnan().any() or _OWN_VALUES.isdisjoint(name.split("/")):
            faults.append((origin, f"{kind_of(x)} in {name or 'its result'}"))
    if faults:
        origin, effect = min(faults)
        raise NonFiniteError(f"{role.name}{_of_member(position)} gave {effect}: {origin.cause}")


def _of_member(position: int | None) -> str:
    numbers = _member_numbers.get() or ()
    position = 0 if position is None and len(numbers) == 1 else position
    return "" if position is None else f" of member {numbers[position]}"
