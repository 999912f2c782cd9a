"""Times contenders in turn, each in its own process, so that no thread pool or heap disturbs another."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

OBSERVATIONS, ACTIONS = 17, 6
ROUNDS, ROUND_SECONDS = 5, 0.6


class Case(NamedTuple):
    algorithm: str = "td3"
    width: int = 64
    batch: int = 64
    members: int = 1
    rows: int = 100_000
    critics: int = 2
    delay: int = 2


class Stepper(NamedTuple):
    """`step()` finishes `updates` units of work, such as one member's critic updates."""

    step: Callable[[], Any]
    updates: int

    def run_for(self, seconds: float) -> float:
        """Step for at least this long, and return the microseconds per unit."""
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            self.step()
            steps += 1
        return elapsed / steps / self.updates * 1e6


class Timing(NamedTuple):
    """The median microseconds per unit, the seconds of the first step, and the process's peak bytes."""

    micros: float
    first_seconds: float
    peak_bytes: int


def peak_bytes() -> int:
    """The most memory that this process has held, since `forget_peak` if that was called. Linux only."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def timed(command: Sequence[str], cwd: Path | None = None, **environment: str) -> tuple[float, str]:
    """The seconds from starting a command to its exit, and what it printed."""
    start = time.perf_counter()
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - start, done.stdout


def seconds_to_import_torch() -> float:
    """The best of three processes that do nothing else."""
    seconds = min(timed([sys.executable, "-c", "import torch"])[0] for _ in range(3))
    print(f"  {'import torch':44}{seconds:8.1f} s")
    return seconds


def megabytes_in(folder: str | Path) -> float:
    return sum(x.lstat().st_size for x in Path(folder).rglob("*") if not x.is_dir()) / 1e6


def _serve(make: Callable[[], Stepper], pipe: Any) -> None:
    stepper = make()
    start = time.perf_counter()
    stepper.step()
    first_seconds = time.perf_counter() - start
    stepper.step()
    pipe.send(first_seconds)
    while pipe.recv():
        pipe.send(stepper.run_for(ROUND_SECONDS))
    pipe.send(peak_bytes())


def interleave(contenders: Mapping[str, Callable[[], Stepper]]) -> dict[str, Timing]:
    """Start the contenders one after another, time them in alternating rounds, and print the result."""
    context, pipes, firsts = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        for name, make in contenders.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_serve, args=(make, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            stack.callback(process.join, 5)
            firsts[name] = pipes[name].recv()
        rounds = [{name: _ask(pipe, True) for name, pipe in pipes.items()} for _ in range(ROUNDS)]
        timings = {
            name: Timing(statistics.median(x[name] for x in rounds), firsts[name], _ask(pipe, False))
            for name, pipe in pipes.items()
        }
    for name, x in timings.items():
        print(
            f"  {name:36}{x.micros:11,.1f} us   first call {x.first_seconds:5.1f} s   "
            f"peak {x.peak_bytes / 1e6:6,.0f} MB"
        )
    return timings


def _ask(pipe: Any, another_round: bool) -> Any:
    time.sleep(0.05)  # The last contender's threads spin for a moment.
    pipe.send(another_round)
    return pipe.recv()


def best(timings: Mapping[str, Timing], prefix: str) -> float:
    """The fastest of the contenders whose names start with `prefix`."""
    return min(x.micros for name, x in timings.items() if name.startswith(prefix))


class Figure(NamedTuple):
    """A ratio, and the least that it should be; or the most, if `at_most`."""

    name: str
    value: float
    target: float | None = None
    at_most: bool = False
