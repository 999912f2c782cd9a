"""C++ kernels as functions that Python or a tape can call. All those of one graph are built together."""

import contextlib
import contextvars
import functools
import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from functional_rl import _torch

Listener = Callable[["Kernel", Sequence[Any]], None]

_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("kernel_listener", default=None)
_INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
# Inductor reports a division by zero through one global pointer, which threads that each run a kernel
# would overwrite. Without it the kernel throws, as it safely can where it starts no threads itself.
_SHARED_FLAG = re.compile(r"^ *inductor_cpu_integer_div_error_flag = .*$", re.MULTILINE)
_ENTRY = """
extern "C" void kernel(int64_t index, int64_t words) {{
    static void (*const table[])(const int64_t*) = {{{names}}};
    int64_t* arguments = reinterpret_cast<int64_t*>(words);
    if (index >= 0) table[index](arguments);
    else arguments[0] = reinterpret_cast<int64_t>(table[~index]);
}}
"""


class Kernel:
    """One C++ function of pointers and integers. Tensors are passed as pointers."""

    def __init__(self, library: "Library", index: int, types: Sequence[str]) -> None:
        self.library, self.types, self._index = library, types, index

    def __call__(self, *args: Any) -> None:
        if (listener := _listener.get()) is not None:
            return listener(self, args)
        words = array("q", [x.data_ptr() if isinstance(x, Tensor) else x for x in args])
        return self.library.entry(self._index, words.buffer_info()[0])

    @functools.cached_property
    def address(self) -> int:
        """Where its `void(const int64_t* arguments)` form is in memory."""
        word = array("q", [0])
        self.library.entry(~self._index, word.buffer_info()[0])
        return word[0]


class Library:
    """Kernels in one shared object. The compiler takes longer to start than to build most kernels."""

    def __init__(self) -> None:
        self._kernels: dict[str, Kernel] = {}
        # By process, because a forked child would wait for its parent's build for ever.
        self._builds: dict[int, Future[Callable[..., None]]] = {}

    def add(self, types: Sequence[str], source: str) -> Kernel:
        """Take in C++ that defines `kernel`, with arguments of these types."""
        return self._kernels.setdefault(source, Kernel(self, len(self._kernels), types))

    def start(self) -> None:
        """Begin to build in the background."""
        if os.getpid() not in self._builds and self._kernels:
            self._builds[os.getpid()] = _build(self._source(), ["int64_t"] * 2)

    @functools.cached_property
    def entry(self) -> Callable[..., None]:
        self.start()
        try:
            return self._builds[os.getpid()].result()
        except Exception:
            # Ctrl-C or a full disk may have stopped the compiler, so the next call tries again.
            self._builds.clear()
            raise

    def _source(self) -> str:
        lines = list(dict.fromkeys(_INCLUDE.findall("\n".join(self._kernels))))
        for number, (source, kernel) in enumerate(self._kernels.items()):
            body = _INCLUDE.sub("", source).replace('extern "C"', "static")
            if "#pragma omp parallel" not in body:
                body = _SHARED_FLAG.sub("", body)
            casts = ", ".join(f"({kind})a[{i}]" for i, kind in enumerate(kernel.types))
            caller = f"static void call(const int64_t* a) {{ kernel({casts}); }}"
            lines += [f"namespace k{number} {{", body, caller, "}"]
        names = ", ".join(f"k{number}::call" for number in range(len(self._kernels)))
        return "\n".join([*lines, _ENTRY.format(names=names)])


def _build(source: str, types: list[str]) -> Future[Callable[..., None]]:
    # Inductor's settings, such as the vector width that the code was written for, live in the context.
    return _builders(os.getpid()).submit(contextvars.copy_context().run, _torch.load_cpp, source, types)


@functools.cache
def _builders(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(2, torch.get_num_threads()))


def precompile_header() -> None:
    """Begin the slowest part of building Inductor's kernels, before there are any."""
    _build(_torch.INDUCTOR_HEADER + '\nextern "C" void kernel() {}', [])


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
