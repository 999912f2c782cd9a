"""What a function's code names, without running it."""

import dis
import functools
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Iterator

from functional_rl._compiler import origins

_IMPORT = dis.opmap["IMPORT_NAME"]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def fragments(code: types.CodeType) -> Iterator[str]:
    """What a computed name may start or end with: `scale_` for `f"scale_{i}"` and for `"scale_%d"`."""
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield from (x for x in re.split(r"{\w*}|%\w", constant) if x.isidentifier() and x.strip("_"))


def imported(code: types.CodeType, package: str | None) -> Iterator[types.ModuleType | None]:
    """The loaded modules that the code's own import statements name."""
    if _IMPORT not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # An import follows two constants: its number of leading dots, and the names that it takes.
    for dots, step in zip(steps, steps[2:], strict=False):
        if step.opcode == _IMPORT:
            try:
                name = importlib.util.resolve_name("." * dots.argval + step.argval, package)
            except ImportError:
                continue
            yield from map(sys.modules.get, (name, name.partition(".")[0]))


def read_by_accessors(kind: type, names: set[str]) -> set[str]:
    """The attributes behind those of `names` that only look something up in an instance of `kind`.

    Other methods are left out. One called `step` may be named by chance, and reads state that always changes.
    """
    members = {name for base in kind.__mro__ for name in vars(base).keys() & names}
    return {found for name in members if _is_accessor(kind, name) for found in _read_by(kind, name)}


def _is_accessor(kind: type, name: str) -> bool:
    return name.startswith(("__", "get", "is_")) or isinstance(_member(kind, name), property)


def _member(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


@functools.lru_cache(4096)
def _read_by(kind: type, method: str) -> frozenset[str]:
    """All that the method names, and the class's other methods that it names."""
    found: set[str] = set()
    pending = [method]
    while pending:
        member = _member(kind, pending.pop())
        fn = member.fget if isinstance(member, property) else member
        if inspect.isfunction(fn) and origins.package_of(fn.__code__.co_filename) != origins.OURS:
            new = {name for code in nested(fn.__code__) for name in code.co_names} - found
            found |= new
            pending += new
    return frozenset(name for name in found if not name.startswith("__"))
