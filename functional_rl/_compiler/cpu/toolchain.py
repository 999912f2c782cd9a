"""Runs the C++ compiler, and says in one sentence why it failed."""

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from functional_rl._base.errors import InputError
from functional_rl._compiler import cache

NO_JIT = "or run without compiling (--no-jit, or frl.disable_jit() in Python)"
_KILLED = re.compile(
    r"signal terminated program|terminated with signal|unable to execute command: (Kill|Term)"
)
_FULL = re.compile(r"No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
# Each operation rounds and wraps around as torch's does.
_FLAGS = (
    "-std=c++17 -w -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
)
_SPEED = "-O2 -ftree-vectorize -fno-exceptions -fno-asynchronous-unwind-tables -fno-stack-protector -pipe"


class KilledError(InputError):
    """Something outside stopped the compiler, so another try may succeed."""


class Toolchain(NamedTuple):
    """A compiler with its flags, and how many floats its vectors hold.

    `target` tells its version, and the processor that `-march=native` means.
    """

    command: tuple[str, ...]
    target: str
    lanes: int


def current() -> Toolchain:
    return _named(os.environ.get("CXX"))


@functools.cache
def _named(chosen: str | None) -> Toolchain:
    compiler = chosen or next(filter(shutil.which, ("g++", "clang++")), "g++")
    # On Arm, every processor has the vectors that kernels use.
    native = ["-march=native", "-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
    name, *flags = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    return described(name, *flags, *([] if any(x.startswith("-march") for x in flags) else native))


def described(*compiler: str) -> Toolchain:
    command = (*compiler, *_FLAGS.split(), *_SPEED.split())
    macros = "\n".join(sorted(_run(command, "-E", "-dM", "-x", "c++", "-").splitlines()))
    lanes = 16 if "__AVX512F__" in macros else 8 if "__AVX2__" in macros else 4
    return Toolchain(command, hashlib.sha256(macros.encode()).hexdigest(), lanes)


def build(tools: Toolchain, source: Path, library: Path, *flags: str) -> None:
    _run(tools.command, str(source), "-o", str(library), *(flags or ["-shared"]), "-pthread")


def _run(command: tuple[str, ...], *arguments: str) -> str:
    compiler = command[0]
    try:
        done = subprocess.run(
            [*command, *arguments], input="", capture_output=True, text=True, errors="replace"
        )
    except (FileNotFoundError, PermissionError):
        raise InputError(
            f"jit needs a C++ compiler and could not run {compiler}. Install g++, point CXX at a compiler "
            f"such as clang++, {NO_JIT}"
        ) from None
    if done.returncode == 0:
        return done.stdout
    if full := _FULL.search(done.stderr):
        raise cache.unusable(cache.root(), full[0])
    if not 0 < done.returncode < 128 or _KILLED.search(done.stderr):
        raise KilledError(
            f"the C++ compiler {compiler} was killed, perhaps for lack of memory. Try again with a "
            f"gigabyte free for each thread, {NO_JIT}"
        )
    lines = done.stderr.splitlines() or ["no message"]
    first = next((line for line in lines if "error" in line), lines[-1])
    raise InputError(f"the C++ compiler {compiler} failed: {first[:300]}. Point CXX at another, {NO_JIT}")
