"""How time and memory grow with members, replay and critics."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import psutil
import torch

import functional_rl as frl
from benchmarks.contenders import ours
from benchmarks.harness import Case, Figure, Stepper, forget_peak, in_new_process, interleave, peak_bytes


def members_and_rows() -> Iterator[Figure]:
    """Small TD3 with ten times the members, and with ten times the replay."""
    sizes = {
        "P=32, 20k": (32, 20_000),
        "P=320, 20k": (320, 20_000),
        "P=32, 100k": (32, 100_000),
        "P=32, 1M": (32, 1_000_000),
    }
    timings = interleave(
        {f"{n} rows": partial(ours.stepper, Case(members=p, rows=r)) for n, (p, r) in sizes.items()}
    )
    few, many, short, long = (x.micros for x in timings.values())
    yield Figure("time per member-update, P=320 / P=32", many / few, 1.3, at_most=True)
    yield Figure("time per member-update, 1M rows / 100k", long / short, 1.3, at_most=True)


def _sampler(rows: int) -> Stepper:
    replay, keys = ours.filled(frl.data.PrioritizedReplay, 4, rows), frl.split(frl.key(0), 4)
    sample, calls = frl.jit(lambda call: replay.sample(frl.fold_in(keys, call), (256,))), itertools.count()
    return Stepper(lambda: sample(torch.tensor(next(calls))), 1)


def priorities() -> Iterator[Figure]:
    """Prioritized batches of 256 rows for 4 members."""
    short, long = interleave(
        {f"{rows:,} rows": partial(_sampler, rows) for rows in (10_000, 1_000_000)}
    ).values()
    yield Figure("prioritized sampling, 1M rows / 10k", long.micros / short.micros, 3, at_most=True)


def _seconds_to_compile(length: int) -> float:
    def loss(weight: torch.Tensor, xs: torch.Tensor) -> torch.Tensor:
        return frl.scan(lambda h, x: ((h @ weight + x).tanh(), h.sum()), xs[0], xs)[1].mean()

    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        # The first function of a process also pays for imports and the C++ header.
        frl.jit(torch.sin)(torch.ones(3))
        start = time.perf_counter()
        frl.jit(torch.func.grad(loss))(torch.eye(16), torch.ones(length, 8, 16))
        return time.perf_counter() - start


def scan() -> Iterator[Figure]:
    """The first call of the gradient of a recurrent layer, from an empty cache."""
    short, long = (in_new_process(_seconds_to_compile, length) for length in (10, 10_000))
    print(f"  {short:.1f} s for 10 steps, and {long:.1f} s for 10,000")
    yield Figure("compiling a scan, 10,000 steps / 10", long / short, 1.25, at_most=True)


def _used_bytes(case: Case, seconds: float) -> tuple[int, int, int]:
    """Above an idle process: the peak after compiling, and what is held early and late in a run."""
    idle = psutil.Process().memory_info().rss
    stepper = ours.stepper(case)
    stepper.step()
    forget_peak()
    held = []
    for share in (0.1, 0.9):
        stepper.run_for(share * seconds)
        held.append(psutil.Process().memory_info().rss - idle)
    return peak_bytes() - idle, *held


def critics() -> Iterator[Figure]:
    """One SAC-N run at 256x256, batch 256, with 50 and 500 critics."""
    cases = {f"{n} critics": Case("sac-n", 256, 256, rows=10_000, critics=n, delay=1) for n in (50, 500)}
    few, many = interleave({name: partial(ours.stepper, case) for name, case in cases.items()}).values()
    small, large = (in_new_process(_used_bytes, case, 2)[0] for case in cases.values())
    print(f"  memory above an idle process: {small / 1e6:,.0f} and {large / 1e6:,.0f} MB")
    yield Figure("SAC-N time, 500 critics / 50", many.micros / few.micros, 10, at_most=True)
    yield Figure("SAC-N memory, 500 critics / 50", large / small, 10, at_most=True)


def memory() -> Iterator[Figure]:
    """Small TD3, P=32, with 1 GB of replay."""
    case = Case(members=32, rows=200_000)
    peak, early, late = in_new_process(_used_bytes, case, 30)
    agent = ours.agent_of(case)
    state, row = (
        sum(x.nbytes for x in frl.tree.leaves(t)) for t in (agent.init(frl.key(0)), ours.random_rows(1))
    )
    # Both hidden layers of both critics, forwards and backwards.
    activations = 2 * 2 * 2 * case.batch * case.width * 4
    needed = case.members * (state + case.rows * row + activations)
    print(f"  peak {peak / 1e6:,.0f} MB for {needed / 1e6:,.0f} MB of state, replay and activations")
    yield Figure("peak memory / what it must hold", peak / needed, 1.3, at_most=True)
    yield Figure("memory after 30 s / after 3 s", late / early, 1.01, at_most=True)
