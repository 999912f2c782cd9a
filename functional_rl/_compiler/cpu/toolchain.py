"""Runs the C++ compiler, and says in one sentence why it failed."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from functional_rl._compiler import cache, inductor
from functional_rl.errors import InputError

_NO_JIT = "or run without compiling (--no-jit, or frl.disable_jit() in Python)"
_KILLED = re.compile(
    r"signal terminated program|terminated with signal|unable to execute command: (Kill|Term)"
)
_FULL = re.compile(r"No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
_NO_OPENMP = re.compile(r"omp\.h.*(No such file|not found)|cannot find -lg?omp|unsupported option '-fopenmp'")


class KilledError(InputError):
    """Something outside stopped the compiler, so another try may succeed."""


class Toolchain(NamedTuple):
    """A compiler and its flags. `target` tells its version and the processor that `-march=native` means."""

    command: inductor.Command
    target: str


def current() -> Toolchain:
    return _identified(inductor.cpp_command())


@functools.cache
def _identified(command: inductor.Command) -> Toolchain:
    # conda-forge's torch keeps Sleef, the vector maths that kernels call, in a library of its own.
    folders = [Path(flag[2:]) for flag in command.link_flags if flag.startswith("-L")]
    sleef = [str(path) for folder in folders for path in sorted(folder.glob("libsleef.so*"))][:1]
    macros = sorted(_run(command, "-E", "-dM", "-x", "c++", "-").splitlines())
    target = hashlib.sha256("\n".join(macros).encode()).hexdigest()
    return Toolchain(command._replace(link_flags=(*command.link_flags, *sleef)), target)


def precompiled_header(tools: Toolchain) -> Path:
    """Inductor's header, which takes several times as long to compile as most kernels do."""
    with cache.entry(tools, inductor.HEADER) as folder:
        if not (header := folder / "prefix.h").exists():
            header.write_text(inductor.HEADER + "\n")
            _run(tools.command, "-x", "c++-header", str(header), "-o", f"{header}.gch")
    return header


def load(tools: Toolchain, source: str) -> ctypes.CDLL:
    """The shared library that the source builds to."""
    with cache.entry(tools, source) as folder:
        code, library = folder / "kernels.cpp", folder / "kernels.so"
        if not library.exists():
            code.write_text(source, "utf-8")
            header = ["-include", str(precompiled_header(tools))] if inductor.HEADER in source else []
            _run(tools.command, *header, str(code), "-o", str(library), *tools.command.link_flags)
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise InputError(
                f"jit cannot load what it compiled ({error}). Point CXX at a compiler that suits this build "
                f"of torch and TORCHINDUCTOR_CACHE_DIR at a disk that allows programs, {_NO_JIT}"
            ) from None


def _run(command: inductor.Command, *arguments: str) -> str:
    whole = [command.compiler, *command.flags, "-w", *arguments]
    done = subprocess.run(whole, input="", capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return done.stdout
    if full := _FULL.search(done.stderr):
        raise cache.unusable(cache.root(), full[0])
    if not 0 < done.returncode < 128 or _KILLED.search(done.stderr):
        raise KilledError(
            f"the C++ compiler {command.compiler} was killed, perhaps for lack of memory. Try again with a "
            f"gigabyte free for each thread, {_NO_JIT}"
        )
    if _NO_OPENMP.search(done.stderr):
        raise InputError(
            f"the C++ compiler {command.compiler} lacks OpenMP (omp.h). Install it (libomp-dev for clang++), "
            f"point CXX at g++, {_NO_JIT}"
        )
    lines = done.stderr.splitlines() or ["no message"]
    first = next((line for line in lines if "error" in line), lines[-1])
    raise InputError(
        f"the C++ compiler {command.compiler} failed: {first[:300]}. Point CXX at another, {_NO_JIT}"
    )
