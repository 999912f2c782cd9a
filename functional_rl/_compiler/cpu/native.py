"""C++ kernels as functions that Python or a tape can call. All those of one graph are built together."""

import contextlib
import contextvars
import ctypes
import functools
import os
import re
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functional_rl._compiler import inductor
from functional_rl._compiler.cpu import exceptions, pace, tanh, toolchain

Listener = Callable[["Kernel", Sequence[Any]], None]

_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("kernel_listener", default=None)
_INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
_STANDARD_HEADERS = [f"#include <{name}>" for name in ("cstdint", "cstdio", "exception")]
_ENTRY = """
using Function = void (*)(const int64_t*);
static const Function table[] = {{{names}}};
extern "C" Function address(int64_t index) {{ return table[index]; }}
// Gives the message of the error, if there is one.
extern "C" const char* call(Function function, const int64_t* arguments) {{
    thread_local char message[2048];
    try {{
        function(arguments);
    }} catch (const std::exception& error) {{
        std::snprintf(message, sizeof message, "%s", error.what());
        return message;
    }}
    return nullptr;
}}
"""


class Kernel:
    """One C++ function of pointers and integers. Tensors are passed as pointers."""

    def __init__(self, library: "Library", index: int, types: Sequence[str]) -> None:
        self.library, self.types, self.index = library, types, index

    def __call__(self, *args: Any) -> None:
        if (listener := _listener.get()) is not None:
            return listener(self, args)
        self._call(array("q", [x.data_ptr() if isinstance(x, Tensor) else x for x in args]))

    def with_threads(self, *numbers: int) -> Callable[[int], None]:
        """The call with these arguments, which still lacks its last: the number of threads."""
        words = array("q", [*numbers, 0])

        def call(threads: int) -> None:
            words[-1] = threads
            self._call(words)

        return call

    def _call(self, words: "array[int]") -> None:
        if (message := self.library.loaded.call(self.address, words.buffer_info()[0])) is not None:
            raise RuntimeError(message.decode(errors="replace").partition("\nException raised from")[0])

    @functools.cached_property
    def address(self) -> int:
        """Where its `void(const int64_t* arguments)` form is in memory."""
        return int(self.library.loaded.address(self.index))


class Library:
    """Kernels in one shared object. The compiler takes longer to start than to build most kernels."""

    def __init__(self, tools: toolchain.Toolchain | None = None) -> None:
        self._tools = tools
        self._kernels: dict[str, Kernel] = {}
        # By process, because a forked child would wait for its parent's build for ever.
        self._builds: dict[int, Future[ctypes.CDLL]] = {}

    @classmethod
    def from_file(cls, path: Path) -> "Library":
        """One that an earlier process has built."""
        library = cls()
        library.loaded = _typed(ctypes.CDLL(str(path)))
        return library

    @property
    def path(self) -> Path:
        return Path(self.loaded._name)

    def add(self, types: Sequence[str], source: str) -> Kernel:
        """Take in C++ that defines `kernel`, with arguments of these types."""
        return self._kernels.setdefault(source, Kernel(self, len(self._kernels), types))

    def start(self) -> None:
        """Begin to build in the background."""
        if os.getpid() not in self._builds and self._kernels:
            tools = self._tools or toolchain.current()
            self._builds[os.getpid()] = _builders(os.getpid()).submit(toolchain.load, tools, self._source())

    @functools.cached_property
    def loaded(self) -> ctypes.CDLL:
        try:
            library = self._wait()
        except toolchain.KilledError:
            # A signal to the whole process group also reaches the compiler, and a run goes on to save itself.
            library = self._wait()
        return _typed(library)

    def _wait(self) -> ctypes.CDLL:
        self.start()
        try:
            return self._builds[os.getpid()].result()
        except Exception:
            # The cause may be gone by the next call.
            self._builds.clear()
            raise

    def _source(self) -> str:
        lines = [
            *dict.fromkeys(_INCLUDE.findall("\n".join(self._kernels)) + _STANDARD_HEADERS),
            exceptions.HELPERS,
        ]
        for number, (source, kernel) in enumerate(self._kernels.items()):
            body = _INCLUDE.sub("", source).replace('extern "C"', "static")
            if inductor.HEADER in source:
                body = tanh.quickened(exceptions.carried_out_of_threads(pace.on_any_number_of_threads(body)))
            casts = ", ".join(f"({kind})a[{i}]" for i, kind in enumerate(kernel.types))
            caller = f"static void call(const int64_t* a) {{ kernel({casts}); }}"
            lines += [f"namespace k{number} {{", body, caller, "}"]
        names = ", ".join(f"k{number}::call" for number in range(len(self._kernels)))
        return "\n".join([*lines, _ENTRY.format(names=names)])


def _typed(library: ctypes.CDLL) -> ctypes.CDLL:
    library.address.argtypes, library.address.restype = [ctypes.c_int64], ctypes.c_void_p
    library.call.argtypes, library.call.restype = [ctypes.c_void_p] * 2, ctypes.c_char_p
    return library


@functools.cache
def _builders(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(2, torch.get_num_threads()), initializer=_give_way)


def _give_way() -> None:
    """Compilers inherit this thread's priority. They should not slow down Python, which feeds them."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.getpriority(os.PRIO_PROCESS, 0) + 5)


def precompile_header(tools: toolchain.Toolchain) -> None:
    """Begin the slowest part of building Inductor's kernels, before there are any."""
    _builders(os.getpid()).submit(toolchain.precompiled_header, tools)


def packaged(name: str, types: Sequence[str], preamble: str = "") -> Kernel:
    """The kernel in this package's `name.cpp`, which is built on first use."""
    source = resources.files(__package__).joinpath(f"{name}.cpp").read_text("utf-8")
    return Library().add(types, preamble + source)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Inside the block, each kernel tells `listener` of its call and does not run."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
