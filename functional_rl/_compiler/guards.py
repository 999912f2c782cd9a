"""Notices when a Python value that a traced function can reach has changed since the trace.

This is a best effort: the rule is that such values are read when the function is traced, and `check_jit`
finds what the search misses. The search follows closures, containers, and the globals and attributes that
the user's own code names. Tensors found this way are read by reference, so only replacing one, or its
memory, counts as a change. The globals of installed packages are taken to be constant.
"""

import collections
import dataclasses
import enum
import functools
import inspect
import os
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

Read = Callable[[], Any]


class Guard(NamedTuple):
    """`read()` gave `value` when the function was traced."""

    read: Read
    value: Any
    name: str


class _Memory(NamedTuple):
    address: int
    shape: torch.Size
    strides: tuple[int, ...]


Snapshot = dict[tuple[int, Any], Guard]

_MISSING = object()
# Every call compares what is watched, so these bound its cost.
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 20
_SCALARS = (bool, int, float, complex, str, bytes)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, np.__file__, Path(__file__).parent)),
    "<frozen",
)
_MODULE_CONTENTS = {"_modules", "_parameters", "_buffers"}
_CONTAINERS = (tuple, list, dict, set, collections.deque, np.ndarray)
# Code uses these attributes without naming them.
_IMPLIED = {"forward"} | {
    f"__{name}__"
    for names in (
        "call wrapped getattr getitem contains iter len bool int float",
        "add sub mul truediv matmul",
    )
    for name in names.split()
}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_READ_BY_STRING = {"getattr", "hasattr", "attrgetter"}
_READ_IN_BULK = {"vars", "__dict__", "asdict", "astuple"}


def snapshot(*roots: object) -> Snapshot:
    """Record every value within reach of `roots`."""
    return _Search(roots).found


def settled(before: Snapshot, after: Snapshot) -> list[Guard]:
    """Keep what tracing left alone: a counter that the function bumps is not an input of it."""
    return [new for place, new in after.items() if place in before and _same(before[place].value, new.value)]


def on_memory(x: torch.Tensor) -> list[Guard]:
    """For a tensor that compiled code reads where it lies."""
    reads: dict[str, Read] = {
        "the memory of a tensor": lambda: _Memory(x.data_ptr(), x.shape, x.stride()),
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
    return all((now := read()) is value or _same(now, value) for read, value, _ in guards)


def broken(guards: list[Guard]) -> list[Guard]:
    return [guard for guard in guards if not hold([guard])]


def may_return(guards: list[Guard]) -> bool:
    """Whether these values are like a flag's. Waiting for an object to come back would keep it in memory."""
    plain = (*_SCALARS, type(None), enum.Enum, np.generic, types.FunctionType, types.BuiltinFunctionType)
    return all(isinstance(guard.value, plain) for guard in guards)


def _same(a: object, b: object) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | np.generic):
        # Unlike ==, this tells 0.0 from -0.0 and finds NaN equal to itself.
        return repr(a) == repr(b)
    return a is b or (isinstance(a, (*_SCALARS, frozenset, _Memory)) and a == b)


def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith(_LIBRARY_FOLDERS)


def _users_classes(kind: type) -> list[type]:
    """The class and its ancestors, less those that a library defines."""
    return [
        base
        for base in kind.__mro__
        if base.__module__ not in sys.builtin_module_names
        and _is_users(getattr(sys.modules.get(base.__module__), "__file__", None) or "<interactive>")
    ]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item(items: list[Any] | collections.deque[Any], index: int) -> Any:
    return items[index] if index < len(items) else _MISSING


class _Search:
    def __init__(self, roots: tuple[object, ...]) -> None:
        self.found: Snapshot = {}
        self.names = set(_IMPLIED)
        self.strings: set[str] = set()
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

    def watch(self, owner: object, place: Any, read: Read, name: object = None) -> None:
        if (id(owner), place) not in self.found:
            self.found[id(owner), place] = Guard(
                read, read(), repr(name) if name else f"a {type(owner).__name__}"
            )
            self.pending.append(read())

    def entry(self, mapping: Any, name: Any) -> None:
        self.watch(mapping, name, functools.partial(mapping.get, name, _MISSING), name)

    def visit(self, value: Any) -> None:
        if isinstance(value, str):
            self.strings.add(value)
        elif value is None or isinstance(value, _SCALARS):
            return
        elif isinstance(value, torch.Tensor):
            self.tensor(value)
        elif isinstance(value, types.FunctionType):
            self.function(value)
        elif isinstance(value, types.MethodType):
            self.pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self.pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            self.pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self.pending.append(value.__func__)
        elif isinstance(value, _CONTAINERS):
            self.container(value)
            self.owners += [value] if _users_classes(type(value)) else []
        elif isinstance(value, type):
            self.pending += [vars(base).get(name) for base in _users_classes(value) for name in _CONSTRUCTORS]
            self.owners.append(value)
        elif isinstance(value, types.ModuleType):
            self.owners += [value] if _is_users(getattr(value, "__file__", None)) else []
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self.owners.append(value)

    def tensor(self, value: torch.Tensor) -> None:
        try:
            self.watch(value, None, value.data_ptr)
        except RuntimeError:
            return  # Sparse tensors and those left over from a trace have no memory to point at.

    def function(self, fn: types.FunctionType) -> None:
        self.pending += [fn.__defaults__, fn.__kwdefaults__]
        if not _is_users(fn.__code__.co_filename):
            self.pending += map(_cell, fn.__closure__ or ())
            return
        self.owners.append(fn)
        # A notebook's autoreload swaps these inside the existing function.
        for name in ("__code__", "__defaults__"):
            self.watch(fn, name, functools.partial(getattr, fn, name), name)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if name != "__class__":
                self.watch(cell, None, functools.partial(_cell, cell), name)
        for code in _nested(fn.__code__):
            self.names.update(code.co_names)
            self.pending += [constant for constant in code.co_consts if isinstance(constant, str | tuple)]
            for name in fn.__globals__.keys() & code.co_names:
                self.entry(fn.__globals__, name)

    def container(self, value: Any) -> None:
        if isinstance(value, tuple):
            self.pending += value
        elif value.nbytes > _MOST_BYTES if isinstance(value, np.ndarray) else len(value) > _MOST_ITEMS:
            warnings.warn(
                f"a {type(value).__name__} that this function refers to is too large for jit to watch, so "
                "changes inside it will be missed; make it a tensor or a tuple, or pass it as an argument",
                stacklevel=1,
            )
        elif isinstance(value, np.ndarray):
            self.watch(value, None, value.tobytes)
        elif isinstance(value, set):
            self.watch(value, None, functools.partial(frozenset, value))
        else:
            self.watch(value, len, value.__len__)
            if isinstance(value, dict):
                for name in value:
                    self.entry(value, name)
            else:
                for index in range(len(value)):
                    self.watch(value, index, functools.partial(_item, value, index))

    def attribute(self, owner: object, name: str) -> None:
        """Watch what `owner` itself holds under `name`, which may be nothing so far."""
        own = getattr(owner, "__dict__", {})
        self.watch(owner, (getattr, name), functools.partial(own.get, name, _MISSING), name)

    def attributes(self, owner: Any) -> None:
        own = getattr(owner, "__dict__", {})
        if type(owner).__module__.startswith("functional_rl."):
            # Our records are frozen and our counters are no inputs, but either may hold user code.
            held = own.values() if dataclasses.is_dataclass(owner) else filter(callable, own.values())
            self.pending += [value for value in held if id(value) not in self.seen]
            if dataclasses.is_dataclass(owner):
                return
        spelled = set(filter(str.isidentifier, self.strings)) if self.names & _READ_BY_STRING else set()
        # The search does not read our own code, so our classes list what their pure methods depend on.
        names = self.names | spelled | set(getattr(type(owner), "_READ_WHEN_TRACED", ()))
        classes = _users_classes(owner if isinstance(owner, type) else type(owner))
        for name in spelled | (names & {name for base in classes for name in vars(base)}):
            for base in classes:
                self.attribute(base, name)
        if isinstance(owner, type):
            return
        if self.names & _READ_IN_BULK and not isinstance(owner, types.ModuleType):
            names |= set(own)
        if isinstance(owner, torch.nn.Module):
            names |= {name for name in own if not name.startswith("_")} | _MODULE_CONTENTS
        for name in names:
            if name in own or name in spelled:
                self.attribute(owner, name)
            if name in own or name.startswith("__"):
                continue
            inherited = inspect.getattr_static(owner, name, _MISSING)
            if isinstance(inherited, types.MemberDescriptorType):
                self.watch(owner, name, functools.partial(getattr, owner, name, _MISSING), name)
            elif inherited is not _MISSING:
                self.attribute(owner, name)
