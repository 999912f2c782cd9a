"""Notices when a Python value that a traced function can reach has changed since the trace.

The search follows closures, containers, and the globals and attributes that the user's own code
names. Tensors found this way are read by reference, so only replacing one counts as a change.
"""

import dataclasses
import functools
import inspect
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

Read = Callable[[], Any]
Snapshot = dict[tuple[int, Any], tuple[Read, Any]]

_MISSING = object()
_LARGEST_WATCHED = 4096
_SCALARS = (bool, int, float, complex, str, bytes)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parent) for file in (torch.__file__, np.__file__, Path(__file__).parent)),
    "<frozen",
)
_MODULE_CONTENTS = {"_modules", "_parameters", "_buffers"}


def snapshot(*roots: object) -> Snapshot:
    """Record every value within reach of `roots`."""
    return _Search(roots).found


def settled(before: Snapshot, after: Snapshot) -> list[tuple[Read, Any]]:
    """Keep what tracing left alone: a counter that the function bumps is not an input of it."""
    return [entry for place, entry in after.items() if place in before and _same(before[place][1], entry[1])]


def hold(guards: list[tuple[Read, Any]]) -> bool:
    """Whether every value is as it was recorded."""
    return all((now := read()) is value or _same(now, value) for read, value in guards)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _SCALARS) and repr(a) == repr(b))


def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith(_LIBRARY_FOLDERS)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else _MISSING


class _Search:
    def __init__(self, roots: tuple[object, ...]) -> None:
        self.found: Snapshot = {}
        self.names = {"__call__", "forward"}
        self.pending = list(roots)
        self.owners: list[Any] = []
        self.seen: dict[int, object] = {}
        while self.pending:
            while self.pending:
                value = self.pending.pop()
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self.visit(value)
            # Last, because each function visited may name further attributes.
            for owner in self.owners:
                self.attributes(owner)

    def watch(self, owner: object, place: Any, read: Read) -> None:
        if (id(owner), place) not in self.found:
            self.found[id(owner), place] = read, read()
            self.pending.append(read())

    def entry(self, mapping: Any, name: Any) -> None:
        self.watch(mapping, name, functools.partial(mapping.get, name, _MISSING))

    def visit(self, value: Any) -> None:
        if isinstance(value, (*_SCALARS, torch.Tensor)):
            return
        if isinstance(value, types.FunctionType):
            self.function(value)
        elif isinstance(value, types.MethodType):
            self.pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self.pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            self.pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self.pending.append(value.__func__)
        elif isinstance(value, tuple | list | dict | np.ndarray):
            self.container(value)
        elif isinstance(value, types.ModuleType):
            self.owners += [value] if _is_users(getattr(value, "__file__", None)) else []
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self.owners.append(value)

    def function(self, fn: types.FunctionType) -> None:
        self.pending += [fn.__defaults__, fn.__kwdefaults__]
        if not _is_users(fn.__code__.co_filename):
            self.pending += map(_cell, fn.__closure__ or ())
            return
        for cell in fn.__closure__ or ():
            self.watch(cell, None, functools.partial(_cell, cell))
        for name in _names(fn.__code__):
            self.names.add(name)
            if name in fn.__globals__:
                self.entry(fn.__globals__, name)

    def container(self, value: Any) -> None:
        if (value.size if isinstance(value, np.ndarray) else len(value)) > _LARGEST_WATCHED:
            return
        if isinstance(value, tuple):
            self.pending += value
        elif isinstance(value, np.ndarray):
            self.watch(value, None, value.tobytes)
        else:
            self.watch(value, len, value.__len__)
            if isinstance(value, dict):
                for name in value:
                    self.entry(value, name)
            else:
                for index in range(len(value)):
                    self.watch(value, index, functools.partial(_item, value, index))

    def attributes(self, owner: Any) -> None:
        own = getattr(owner, "__dict__", {})
        if type(owner).__module__.startswith("functional_rl."):
            # Our records are frozen and our counters are no inputs, but either may hold user code.
            held = own.values() if dataclasses.is_dataclass(owner) else filter(callable, own.values())
            self.pending += [value for value in held if id(value) not in self.seen]
            return
        names = set(self.names)
        if isinstance(owner, torch.nn.Module):
            names |= {name for name in own if not name.startswith("_")} | _MODULE_CONTENTS
        for name in names:
            if name in own:
                self.entry(own, name)
                continue
            inherited = inspect.getattr_static(owner, name, _MISSING)
            if isinstance(inherited, types.MemberDescriptorType) and not name.startswith("__"):
                self.watch(owner, name, functools.partial(getattr, owner, name, _MISSING))
            elif isinstance(inherited, (*_SCALARS, dict, list, tuple)) or _is_users(_file_of(inherited)):
                self.watch(owner, name, functools.partial(inspect.getattr_static, owner, name, _MISSING))


def _file_of(attribute: Any) -> str | None:
    fn = attribute.fget if isinstance(attribute, property) else getattr(attribute, "__func__", attribute)
    return fn.__code__.co_filename if isinstance(fn, types.FunctionType) else None
