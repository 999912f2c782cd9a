"""Finds the Python values that a function can reach.

The search follows closures, containers, and the globals and attributes that code names. It reads the user's
code, and that of installed packages, which may be the user's too. Of a library it reads only the accessors
of the objects that it meets, and takes its globals to be constant unless other code names them.
"""

import array
import collections
import contextvars
import ctypes
import dataclasses
import functools
import gc
import inspect
import mmap
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from functional_rl._compiler import origins
from functional_rl._compiler.guards import code, contents
from functional_rl._compiler.guards.contents import Part
from functional_rl._compiler.guards.values import MISSING, Guard, Items

Snapshot = dict[tuple[int, object], Guard]

# An installed package that shows this many functions is a library: its guards would slow every call.
_MOST_FUNCTIONS = 300
_NUMBERS = {type(None), bool, int, float, complex, bytes}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_CONTENTS = {"_modules", "_parameters", "_buffers", *_HOOKS}
_BUFFERS = (bytearray, memoryview, array.array, mmap.mmap, ctypes.Array, ctypes._SimpleCData, np.void)
_CONTAINERS: list[tuple[type | tuple[type, ...], Callable[[Any], Iterator[Part]]]] = [
    (dict, contents.of_dict),
    ((list, collections.deque), contents.of_sequence),
    (set, contents.of_set),
    (np.ndarray, contents.of_array),
    (_BUFFERS, contents.of_buffer),
]
# These keep what they stand for in no attribute.
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# Code uses these attributes without naming them.
_IMPLIED = {"forward"} | {
    f"__{name}__"
    for names in (
        "call wrapped getattr getattribute get getitem missing contains iter reversed next len enter exit",
        "bool int float index array neg abs lt le gt ge",
        "add sub mul truediv floordiv mod pow matmul radd rsub rmul rtruediv rpow rmatmul",
    )
    for name in names.split()
}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_READ_BY_STRING = {"getattr", "hasattr", "attrgetter", "methodcaller", "get_wrapper_attr"}
_READ_IN_BULK = {"vars", "__dict__", "asdict", "astuple"}


class _LibraryError(Exception):
    """The package that it names has turned out to be a library."""


def within_reach(*roots: object) -> "Search":
    libraries = origins.KNOWN_LIBRARIES
    while True:
        try:
            return Search(roots, libraries)
        except _LibraryError as error:
            libraries |= {error.args[0]}


def _cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Search:
    """`found` has a guard for each place within reach of the roots, and `seen` each object, by its id."""

    def __init__(self, roots: tuple[object, ...], libraries: frozenset[str]) -> None:
        self.found: Snapshot = {}
        self.seen: dict[int, object] = {}
        self._libraries = libraries
        self._functions_read: collections.Counter[str] = collections.Counter()
        self._names = set(_IMPLIED)
        self._strings: set[str] = set()
        # The strings of code that calls `getattr`, which may build a name of them.
        self._fragments: set[str] = set()
        self._pending = list(roots)
        # Objects with attributes, and dicts of which only the entries that a string spells count.
        self._owners: list[object] = []
        self._namespaces: list[Mapping[str, object]] = []
        self._follow()

    def _follow(self) -> None:
        # By id, how many names there were when an owner's attributes were last looked at.
        looked_at: dict[int, int] = {}
        while self._pending:
            self._visit_pending()
            # Last, because each function visited may name further attributes.
            names = self._names | self._spelled()
            known = len(names) + len(self._fragments)
            for owner in self._owners:
                if looked_at.get(id(owner)) != known:
                    looked_at[id(owner)] = known
                    self._attributes(owner, names)
            for namespace in self._namespaces:
                self._entries(namespace, self._strings)
        if spelled := self._spelled():
            for owner in self._owners:
                self._later_attributes(owner, spelled)

    def _spelled(self) -> frozenset[str]:
        """The strings that may be used as the name of an attribute."""
        return frozenset(filter(str.isidentifier, self._strings if self._names & _READ_BY_STRING else ()))

    def _visit_pending(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _NUMBERS and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(value)

    def _watch(self, owner: object, part: Part, *, follow: bool = True) -> None:
        if (id(owner), part.place) not in self.found:
            name = repr(part.name) if isinstance(part.name, str) else f"a {type(owner).__name__}"
            value = part.read()
            self.found[id(owner), part.place] = Guard(part.read, value, name)
            if follow and part.place is not len:
                self._pending += value if type(value) is Items else [value]

    def _entries(self, namespace: Mapping[str, object], names: Iterable[str]) -> None:
        for name in namespace.keys() & names:
            self._watch(namespace, contents.entry(namespace, name))

    def _visit(self, value: Any) -> None:
        # Not isinstance, which would make a lazy proxy load what it stands for.
        kind = type(value)
        if issubclass(kind, str):
            self._strings.add(value)
        elif issubclass(kind, torch.Tensor):
            self._tensor(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif value is sys.modules:
            self._namespaces.append(value)
        elif value is os.environ or value is getattr(os, "environb", None):
            return  # `surroundings` watches just the variables that are read.
        elif kind is contextvars.ContextVar:
            self._watch(value, Part(None, functools.partial(value.get, MISSING), value.name))
        elif not self._wrapper(value) and not self._container(value):
            self._object(value)

    def _wrapper(self, value: Any) -> bool:
        """Follow a value that only stands for others. Return whether it is one."""
        kind = type(value)
        if kind is types.MethodType:
            self._pending += [value.__func__, value.__self__]
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self._pending += [] if inspect.ismodule(value.__self__) else [value.__self__]
        elif issubclass(kind, functools.partial | functools.partialmethod):
            self._pending += [value.func, value.args, value.keywords]
        elif issubclass(kind, property):
            self._pending.append(value.fget)
        elif issubclass(kind, functools.cached_property):
            self._pending.append(value.func)
        elif issubclass(kind, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif issubclass(kind, weakref.ref):
            self._pending.append(value())
        elif issubclass(kind, _VIEWS):
            self._pending += gc.get_referents(value)
        else:
            return False
        return True

    def _container(self, value: Any) -> bool:
        """Watch what a container holds. Return whether it is one."""
        kind = type(value)
        parts = next((parts for kinds, parts in _CONTAINERS if issubclass(kind, kinds)), None)
        if parts is None and kind.__module__.startswith("pandas") and hasattr(kind, "axes"):
            parts = contents.of_table
        if parts is not None:
            for part in parts(value):
                self._watch(value, part)
            self._pending += dict.keys(value) if issubclass(kind, dict) else ()
        elif issubclass(kind, tuple | frozenset):
            self._pending += value
        else:
            return False
        self._owners += [value] if self._read_classes(kind) else []
        return True

    def _object(self, value: object) -> None:
        if issubclass(type(value), torch.nn.Module):
            self._global_hooks()
        if type(value).__dictoffset__ or hasattr(type(value), "__slots__") or hasattr(value, "__dict__"):
            self._owners.append(value)

    def _class(self, kind: type) -> None:
        if issubclass(kind, torch.nn.Module):
            self._global_hooks()
        self._pending += [vars(base).get(name) for base in self._read_classes(kind) for name in _CONSTRUCTORS]
        self._owners.append(kind)

    def _global_hooks(self) -> None:
        self._pending += [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]

    def _tensor(self, value: torch.Tensor) -> None:
        try:
            self._watch(value, Part(None, value.data_ptr))
        except RuntimeError:
            return  # Sparse tensors and those left over from a trace have no memory to point at.

    def _function(self, fn: types.FunctionType) -> None:
        self._pending += [fn.__defaults__, fn.__kwdefaults__]
        package = origins.package_of(fn.__code__.co_filename)
        if package in self._libraries:
            self._pending += map(_cell, fn.__closure__ or ())
            return
        if package is not None:
            self._functions_read[package] += 1
            if self._functions_read[package] > _MOST_FUNCTIONS:
                raise _LibraryError(package)
        self._owners.append(fn)
        # A notebook's autoreload swaps these inside the existing function.
        for name in ("__code__", "__defaults__"):
            self._watch(fn, Part(name, functools.partial(getattr, fn, name), name))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if name != "__class__":
                self._watch(cell, Part(None, functools.partial(_cell, cell), name))
        for body in code.nested(fn.__code__):
            self._names.update(body.co_names)
            self._pending += [constant for constant in body.co_consts if isinstance(constant, str | tuple)]
            if not _READ_BY_STRING.isdisjoint(body.co_names):
                self._fragments.update(code.fragments(body))
            self._pending += code.imported(body, fn.__globals__.get("__package__"))
            self._entries(fn.__globals__, body.co_names)
            self._namespaces += [fn.__globals__] if "globals" in body.co_names else []

    def _read_classes(self, kind: type) -> list[type]:
        """The class and its ancestors, less those that a library defines."""
        return [base for base in kind.__mro__ if origins.package_of_class(base) not in self._libraries]

    def _attribute(self, owner: object, name: str) -> None:
        """Watch what `owner` itself holds under `name`, which may be nothing so far."""
        own = getattr(owner, "__dict__", {})
        self._watch(owner, Part((getattr, name), functools.partial(own.get, name, MISSING), name))

    def _later_attributes(self, owner: Any, spelled: frozenset[str]) -> None:
        """For a `getattr` with a default, which finds an attribute that is added later."""
        if type(owner).__module__.startswith("functional_rl."):
            return
        kind = owner if issubclass(type(owner), type) else type(owner)
        for holder in (owner, *self._read_classes(kind)):
            present = functools.partial(spelled.intersection, getattr(holder, "__dict__", {}))
            self._watch(holder, Part(hasattr, present), follow=False)

    def _attributes(self, owner: Any, names: set[str]) -> None:
        if issubclass(type(owner), types.ModuleType):
            self._module_attributes(owner, names)
        elif issubclass(type(owner), type):
            self._class_attributes(owner, names)
        elif not self._our_record(owner):
            names = names | self._unnamed(owner, names)
            self._class_attributes(type(owner), names)
            self._instance_attributes(owner, names)

    def _our_record(self, owner: object) -> bool:
        """Our records are frozen and our counters are no inputs, but either may hold user code."""
        if not type(owner).__module__.startswith("functional_rl."):
            return False
        is_record, held = dataclasses.is_dataclass(owner), getattr(owner, "__dict__", {}).values()
        self._pending += held if is_record else filter(callable, held)
        return is_record

    def _unnamed(self, owner: object, names: set[str]) -> set[str]:
        """The attributes of an instance that the function may read without naming them."""
        kind, own = type(owner), getattr(owner, "__dict__", {})
        # The search does not read our own code, so our classes list what their pure methods depend on.
        found = set(getattr(kind, "_READ_WHEN_TRACED", ()))
        ends = tuple(self._fragments)
        found |= {name for name in own if ends and (name.startswith(ends) or name.endswith(ends))}
        if self._names & _READ_IN_BULK:
            found |= set(own)
        if issubclass(kind, torch.nn.Module):
            return found | {name for name in own if not name.startswith("_")} | _MODULE_CONTENTS
        packages = set(map(origins.package_of_class, kind.__mro__[:-1]))
        is_a_librarys = packages & self._libraries and origins.OURS not in packages
        return found | code.read_by_accessors(kind, names) if is_a_librarys else found

    def _module_attributes(self, module: types.ModuleType, names: set[str]) -> None:
        own = vars(module)
        if origins.package_of(own.get("__file__") or "<frozen>") not in self._libraries:
            self._entries(own, names | self._strings if names & _READ_IN_BULK else names)
            return
        # A library's `__getattr__` only loads parts lazily, and its built-in functions lead nowhere.
        for name in own.keys() & (names - _IMPLIED):
            self._watch(own, contents.entry(own, name), follow=not inspect.isbuiltin(own[name]))

    def _class_attributes(self, kind: type, names: set[str]) -> None:
        read = self._read_classes(kind)
        for name in {name for base in read for name in vars(base).keys() & names}:
            for base in read:
                self._attribute(base, name)
        for base in kind.__mro__:
            if base not in read and origins.package_of_class(base) != origins.OURS:
                # A library's methods stay as they are, but its classes may hold settings.
                for name in vars(base).keys() & names:
                    if not name.startswith("__") and not hasattr(type(vars(base)[name]), "__get__"):
                        self._attribute(base, name)

    def _instance_attributes(self, owner: object, names: set[str]) -> None:
        own = getattr(owner, "__dict__", {})
        for name in own.keys() & names:
            self._attribute(owner, name)
        # The instance may come to hide what it inherits.
        inherited = {
            name: vars(base)[name] for base in type(owner).__mro__[::-1] for name in vars(base).keys() & names
        }
        for name, member in inherited.items():
            if name in own or name.startswith("__"):
                continue
            if isinstance(member, types.MemberDescriptorType):
                self._watch(owner, Part(name, functools.partial(getattr, owner, name, MISSING), name))
            else:
                self._attribute(owner, name)
