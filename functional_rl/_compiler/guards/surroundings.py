"""Watches the environment variables and the files that a function reads while it is traced."""

import builtins
import contextlib
import contextvars
import functools
import io
import os
from collections.abc import Callable, Hashable, Iterator, Mapping

from functional_rl._compiler import interception
from functional_rl._compiler.guards.values import Guard, Read

# A file's time is too coarse to show a quick rewrite, so one up to this size is compared in full.
_MOST_BYTES = 1 << 20
_open = io.open
_Environ: type = type(os.environ)


class _Reads:
    def __init__(self, guards: list[Guard]) -> None:
        self._guards, self._caller = guards, interception.Caller()
        self._places: set[Hashable] = set()

    def note(self, place: Hashable, read: Read, name: str) -> None:
        if place not in self._places and self._caller.is_the_function():
            self._places.add(place)
            self._guards.append(Guard(read, read(), name))


# Unset in other threads, and after the trace.
_current: contextvars.ContextVar[_Reads] = contextvars.ContextVar("reads")


@contextlib.contextmanager
def watching() -> Iterator[list[Guard]]:
    """Give a list that holds, after the block, a guard for each variable and file that it read."""
    guards: list[Guard] = []
    token = _current.set(_Reads(guards))
    notes: list[tuple[object, str, Callable[..., None]]] = [
        (_Environ, "__getitem__", _note_variable),
        (_Environ, "__iter__", _note_variable_names),
        (_Environ, "__len__", _note_variable_names),
        (builtins, "open", _note_file),
        (io, "open", _note_file),
    ]
    try:
        with interception.replacing((x, name, _noting(getattr(x, name), note)) for x, name, note in notes):
            yield guards
    finally:
        _current.reset(token)
    # What the function changed itself is no input of it.
    guards[:] = [guard for guard in guards if guard.read() == guard.value]


def _noting(fn: Callable[..., object], note: Callable[..., None]) -> Callable[..., object]:
    @functools.wraps(fn)
    def noted(*args: object, **kwargs: object) -> object:
        if (reads := _current.get(None)) is not None:
            note(reads, *args, **kwargs)
        return fn(*args, **kwargs)

    return noted


def _note_variable(reads: _Reads, environ: Mapping[Hashable, object], key: Hashable) -> None:
    reads.note(("variable", key), lambda: environ.get(key), f"the environment variable {key!r}")


def _note_variable_names(reads: _Reads, environ: Mapping[Hashable, object]) -> None:
    reads.note("names", lambda: frozenset(environ), "the set of environment variables")


def _note_file(reads: _Reads, file: object, mode: str = "r", *args: object, **kwargs: object) -> None:
    if "r" in mode and isinstance(file, str | bytes | os.PathLike):
        path = os.fspath(file)
        reads.note(("file", path), functools.partial(_version, path), f"the file {path!r}")


def _version(path: str | bytes) -> Hashable:
    try:
        # Reading a pipe or a device would take from it.
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        if status.st_size > _MOST_BYTES:
            return status.st_ino, status.st_size, status.st_mtime_ns
        with _open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
