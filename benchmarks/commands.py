"""Whole runs by the wall clock, with start-up and compiling."""

import os
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym

import functional_rl as frl
from benchmarks.collection import loop_of
from benchmarks.contenders import ours
from benchmarks.harness import Case, Figure, Stepper, interleave
from benchmarks.learning import BLIND_PPO

_SEEDS = 16
_PENDULUM = "td3 --env Pendulum-v1 --steps 20000 --hidden 64 64 --batch-size 64 --lr 1e-3 --warmup 1000"
_CARTPOLE = "ppo --env CartPole-v1 --steps 100000 --eval-every 100000"


def _seconds(label: str, arguments: list[str], cache: str) -> float:
    start = time.perf_counter()
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)
    print(f"  {label:36}{(seconds := time.perf_counter() - start):8.1f} s")
    return seconds


def _ours(flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "functional_rl",
            "train",
            *flags.split(),
            "--seeds",
            str(_SEEDS),
            "--out",
            f"{folder}/run",
        ]
        return _seconds("functional-rl, empty cache", command, folder)


def _peer(library: str, flags: str) -> float:
    """Every seed as its own process, two at a time, each on its own core."""
    cores: queue.Queue[int] = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)

    def run(folder: str, seed: int) -> None:
        command = [sys.executable, "-m", "benchmarks.peer_run", library, *flags.split(), "--seed", str(seed)]
        pinned = ["taskset", "-c", str(core := cores.get()), *command, "--out", f"{folder}/{seed}.csv"]
        subprocess.run(pinned, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        cores.put(core)

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(run, folder), range(_SEEDS)))
    print(f"  {library:36}{(seconds := time.perf_counter() - start):8.1f} s")
    return seconds


def td3_command() -> Iterator[Figure]:
    """Sixteen TD3 seeds for 20k Pendulum steps. The peers update in bursts, which is their fastest."""
    seconds = _ours(_PENDULUM)
    for name, library, target in (("SBX", "sbx", 3), ("SB3", "stable_baselines3", 8)):
        yield Figure(
            f"16 TD3 runs: x {name}", _peer(library, f"{_PENDULUM} --train-every 40") / seconds, target
        )


def ppo_command() -> Iterator[Figure]:
    """Sixteen PPO seeds for 100k CartPole steps."""
    seconds = _ours(_CARTPOLE)
    yield Figure("16 PPO runs: x SB3", _peer("stable_baselines3", _CARTPOLE) / seconds, 4)


def recurrent_command() -> Iterator[Figure]:
    """Sixteen recurrent PPO seeds for 100k steps.

    The peer runs one pair of seeds, which counts eight times.
    """
    seconds = _ours(f"recurrent-ppo {BLIND_PPO} --memory-size 64 --eval-every 100000")

    def run(core: int) -> None:
        command = [
            "taskset",
            "-c",
            str(core),
            sys.executable,
            "-m",
            "benchmarks.contenders.recurrent_run",
            str(core),
        ]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, sorted(os.sched_getaffinity(0))[:2]))
    print(f"  {'sb3-contrib, one pair':36}{(pair := time.perf_counter() - start):8.1f} s")
    yield Figure("16 recurrent PPO runs: x SB3", _SEEDS / 2 * pair / seconds, 8)


def _first_update(case: Case, label: str, cache: str) -> float:
    code = f"from benchmarks.contenders.ours import *; s = stepper({case._replace(rows=2000)})"
    code += "; s.step(); s.step()"
    return _seconds(label, ["-c", code], cache)


def startup() -> Iterator[Figure]:
    """From starting Python to the end of the first update on a sampled batch."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_first_update(Case(members=32), f"TD3, {x} cache", cache) for x in ("empty", "filled"))
    yield Figure("seconds to the first update", cold, 20, at_most=True)
    yield Figure("first update, filled cache / empty", warm / cold, 1 / 3, at_most=True)
    seconds = []
    for case in (Case("sac", members=16, delay=1), Case("redq", members=16, critics=10, delay=20)):
        with tempfile.TemporaryDirectory() as cache:
            seconds.append(_first_update(case, f"{case.algorithm}, empty cache", cache))
    yield Figure("first update, REDQ / SAC", seconds[1] / seconds[0], 2, at_most=True)


class _Waiting(gym.Wrapper):
    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._seconds = seconds

    def step(self, action: object) -> tuple:
        time.sleep(self._seconds)
        return self.env.step(action)


def _loop(case: Case, wait: float, overlap: int) -> Stepper:
    options = {"seeds": case.members, "warmup": 0, "batch_size": case.batch, "overlap": overlap}
    loop = loop_of(frl.Recipe("td3"), partial(_Waiting, wait), **options)
    return Stepper(lambda: [loop.advance(10**8) for _ in range(16 // loop.stride)], 16)


def overlap() -> Iterator[Figure]:
    """Paper-size TD3, P=4, on a simulator that waits as long as the update takes."""
    case = Case(width=256, batch=256, members=4)
    wait = interleave({"a member's update": partial(ours.stepper, case)}).popitem()[1].micros / 1e6
    turns, together = interleave(
        {f"a step, --overlap {n}": partial(_loop, case, wait, n) for n in (0, 8)}
    ).values()
    yield Figure("steps per second, overlapped / in turns", turns.micros / together.micros, 1.5)
