"""Builds the programs in `rltools_programs` against RLtools' headers, and times whole runs of them."""

import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import timed

PROGRAMS = Path(__file__).with_name("rltools_programs")
# g++ vectorises tanh under -ffast-math and clang++ 14 does not, which makes its PPO several times slower.
_COMPILER = ("g++", "-std=c++17", "-O3", "-march=native", "-ffast-math", "-funroll-loops", "-DNDEBUG")


class Program(NamedTuple):
    path: Path
    back_end: str
    build_seconds: float


class Runs(NamedTuple):
    seconds: float
    returns: list[float]


def _installed(package: str, pattern: str) -> Path:
    (found,) = (x.locate() for x in metadata.files(package) or () if fnmatch(str(x), pattern))
    return Path(found).resolve()


def _linking(*libraries: Path) -> list[str]:
    return ["-Wl,--no-as-needed", *map(str, libraries), f"-Wl,-rpath,{libraries[0].parent}"]


def _openblas() -> list[str]:
    library = _installed("scipy-openblas32", "*/libscipy_openblas.so")
    # This build puts a prefix on its symbols.
    return ["-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS", "-Dcblas_sgemm=scipy_cblas_sgemm", *_linking(library)]


def _mkl() -> list[str]:
    libraries = (_installed("mkl", f"*/libmkl_{x}.so*") for x in ("intel_lp64", "sequential", "core"))
    headers = _installed("mkl-include", "*/mkl.h").parent
    return ["-DRL_TOOLS_BACKEND_ENABLE_MKL", f"-I{headers}", *_linking(*libraries)]


def back_ends() -> dict[str, list[str]]:
    """The flags for each BLAS that is installed. RLtools' own loops take about ten times as long."""
    found = {"OpenBLAS": _openblas()}
    try:
        found["MKL"] = _mkl()
    except metadata.PackageNotFoundError:
        print("  MKL is not installed, so RLtools may not be at its best on x86")
    return found


def build(source: Path, sizes: Mapping[str, float], back_end: str, flags: list[str], folder: Path) -> Program:
    """Compile a program, which sees each of `sizes` as a macro: `steps` as `RUN_STEPS`."""
    headers, path = _installed("rltools", "*/include/rl_tools/rl_tools.h").parents[1], folder / back_end
    macros = [f"-DRUN_{name.upper()}={value}" for name, value in sizes.items()]
    macros.append("-DRL_TOOLS_DISABLE_UNALIGNED_MEMORY_ALLOCATIONS")
    seconds, _ = timed([*_COMPILER, f"-I{headers}", *macros, str(source), *flags, "-o", str(path)])
    return Program(path, back_end, seconds)


def train(program: Program, seeds: Sequence[int], cores: Sequence[int]) -> Runs:
    """Deal the seeds out to one process on each core."""

    def share(index: int) -> tuple[float, str]:
        own = map(str, seeds[index :: len(cores)])
        return timed(["taskset", "-c", str(cores[index]), str(program.path), *own], OPENBLAS_NUM_THREADS="1")

    with ThreadPoolExecutor(len(cores)) as pool:
        shares = list(pool.map(share, range(len(cores))))
    return Runs(max(x for x, _ in shares), [float(x) for _, printed in shares for x in printed.split()])


def whole_seconds(algorithm: str, sizes: Mapping[str, float], seeds: int) -> float:
    """One build and all the seeds, on the back end that a trial of one seed shows to be faster here."""
    cores = sorted(os.sched_getaffinity(0))[:seeds]

    def expected_seconds(program: Program) -> float:
        one = train(program, [0], cores[:1]).seconds
        print(f"  RLtools, trial of {program.back_end}: {program.build_seconds:.1f} s + {one:.1f} s a seed")
        return program.build_seconds + one * seeds / len(cores)

    with tempfile.TemporaryDirectory() as folder:
        source = PROGRAMS / f"{algorithm}.cpp"
        programs = [build(source, sizes, name, flags, Path(folder)) for name, flags in back_ends().items()]
        fastest = min(programs, key=expected_seconds)
        running, returns = train(fastest, range(seeds), cores)
    label, whole = f"RLtools on {fastest.back_end}, {len(cores)} processes", fastest.build_seconds + running
    print(f"  {label:44}{whole:8.1f} s, of which {running:.1f} s after building")
    print(f"  its returns, {statistics.mean(returns):.0f} on average:", *(f"{x:.0f}" for x in returns))
    return whole
