"""Kernels, each named after its source, and their builds, which run in the background while Python traces."""

import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from functional_rl._compiler.cpu import libraries, toolchain

# So many characters of C++ take a few times as long to build as the compiler takes to start.
_WORTH_A_PROCESS = 8000
_addresses: dict[str, int] = {}
_builds: dict[str, Future[None]] = {}
# A forked child would wait for its parent's builds for ever.
os.register_at_fork(after_in_child=_builds.clear)


class Kernel(NamedTuple):
    """One that an earlier process has built is known by its name alone."""

    name: str
    source: str = ""


def kernel(source: str) -> Kernel:
    """From C++ that defines `KERNEL`."""
    digest = hashlib.sha256((_origin(toolchain.current()) + source).encode())
    return Kernel(f"k{digest.hexdigest()[:24]}", source)


@functools.cache
def _origin(tools: toolchain.Toolchain) -> str:
    return hashlib.sha256(f"{tools}{libraries.prelude()}".encode()).hexdigest()


def packaged(name: str, preamble: str = "") -> Kernel:
    """The kernel in `cpp/NAME.cpp`."""
    return kernel(preamble + libraries.packaged(f"{name}.cpp"))


def missing(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Load those that the cache has, and return the rest, unless they are being built."""
    wanted = [x for x in dict.fromkeys(kernels) if x.name not in _addresses and x.name not in _builds]
    if wanted:
        _addresses.update(libraries.found(x.name for x in wanted))
    return [x for x in wanted if x.name not in _addresses]


def are_loaded(kernels: list[Kernel]) -> bool:
    missing(kernels)
    return all(x.name in _addresses for x in kernels)


def start(kernels: Iterable[Kernel]) -> None:
    """Begin to build the kernels that are nowhere yet."""
    new = missing(kernels)
    count = min(_threads(), len(new), 1 + sum(len(x.source) for x in new) // _WORTH_A_PROCESS)
    for batch in (new[i::count] for i in range(count)):
        sources = dict(batch)
        build = _builders(os.getpid()).submit(_build, toolchain.current(), sources)
        _builds.update(dict.fromkeys(sources, build))


def _build(tools: toolchain.Toolchain, sources: dict[str, str]) -> None:
    try:
        _addresses.update(libraries.built(tools, sources))
    except toolchain.KilledError:
        # A signal to the whole process group also reaches the compiler, and a run goes on to save itself.
        _addresses.update(libraries.built(tools, sources))


def addresses(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """Where the kernels are in memory, once they are built."""
    start(kernels := list(dict.fromkeys(kernels)))
    builds = {x.name: build for x in kernels if (build := _builds.get(x.name))}
    try:
        for build in builds.values():
            build.result()
    finally:
        # The cause of a failure may be gone by the next call.
        for name, build in list(_builds.items()):
            if build.done() and (name in builds or build.exception()):
                _builds.pop(name, None)
    return {x: _addresses[x.name] for x in kernels}


def _threads() -> int:
    return max(2, torch.get_num_threads())


@functools.cache
def _builders(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_threads(), initializer=_give_way)


def _give_way() -> None:
    """Compilers inherit this thread's priority. They should not slow down Python, which feeds them."""
    # Only on Linux has a thread a priority of its own.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.getpriority(os.PRIO_PROCESS, 0) + 5)
