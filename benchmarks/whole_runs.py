"""Whole runs on pure environments beside rejax and RLtools, and what else a run's wall clock depends on."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import functional_rl as frl
from benchmarks.contenders import rltools_run
from benchmarks.harness import Figure, megabytes_in, seconds_to_import_torch, timed

_SEEDS, _LR, _EVAL_EPISODES = 16, 1e-3, 10


class Task(NamedTuple):
    algorithm: str
    arguments: dict[str, Any]
    env: str
    steps: int
    options: dict[str, Any]

    def train(self, out: str, *, pure: bool = True, **changes: Any) -> Any:
        evaluation = {"eval_every": self.steps, "eval_episodes": _EVAL_EPISODES}
        options = {"steps": self.steps, "seeds": _SEEDS, **evaluation, **self.options, **changes}
        recipe, env = frl.Recipe(self.algorithm, self.arguments), "frl/" * pure + self.env
        return frl.train(recipe, env, out=out, settings={"lr": _LR}, quiet=True, **options)

    def sizes(self) -> dict[str, float]:
        """Every number that a peer needs for the same work, by name."""
        sizes = {"steps": self.steps, "lr": _LR, "eval_episodes": _EVAL_EPISODES}
        sizes |= self.arguments | self.options
        hidden = sizes.pop("hidden")
        return sizes | {"width": hidden[0], "hidden_layers": len(hidden)}


TASKS = {
    "td3": Task("td3", {"hidden": [64, 64]}, "Pendulum-v1", 20_000, {"batch_size": 64, "warmup": 1000}),
    "ppo": Task(
        "ppo",
        {"hidden": [64, 64], "epochs": 4, "batch_size": 256},
        "CartPole-v1",
        204_800,
        {"num_envs": 16, "rollout_steps": 128},
    ),
}
TASKS["pqn"] = TASKS["ppo"]._replace(algorithm="pqn")


def _ours(
    label: str, name: str, cache: str, out: str = "", threads: str = "", **changes: Any
) -> tuple[float, float]:
    """The seconds of a new process, and those of its call to `train`."""
    with tempfile.TemporaryDirectory() as folder:
        code = (
            "import atexit, gc, time; atexit.register(gc.freeze); import functional_rl as frl; frl.train; "
            "from benchmarks.whole_runs import TASKS; start = time.perf_counter(); "
            f"TASKS[{name!r}].train({out or folder!r}, **{changes}); print(time.perf_counter() - start)"
        )
        chosen = {"OMP_NUM_THREADS": threads} if threads else {}
        whole, printed = timed([sys.executable, "-c", code], TORCHINDUCTOR_CACHE_DIR=cache, **chosen)
    print(f"  {label:44}{whole:8.1f} s, of which {float(printed):.1f} s in train")
    return whole, float(printed)


def _rejax(task: Task, processes: int) -> tuple[float, float]:
    """One process on all cores, or one on each."""
    cores = sorted(os.sched_getaffinity(0))[:processes]
    command = (
        "-m",
        "benchmarks.contenders.rejax_run",
        task.algorithm,
        str(_SEEDS // processes),
        str(task.steps),
    )
    pins = [("taskset", "-c", str(core)) for core in cores] if processes > 1 else [()]
    with ThreadPoolExecutor(processes) as pool:
        found = list(pool.map(lambda pin: timed([*pin, sys.executable, *command]), pins))
    whole, running = max(x for x, _ in found), max(float(printed.split()[0]) for _, printed in found)
    print(f"  {f'rejax, {processes} processes':44}{whole:8.1f} s, of which {running:.1f} s after compiling")
    return whole, running


def _best_rejax(task: Task) -> tuple[float, float]:
    whole, running = map(min, zip(_rejax(task, 2), _rejax(task, 1), strict=True))
    return whole, running


def _against_peers(
    name: str, *, rejax_compiled: float, rejax: float, rltools: float, score: float
) -> Iterator[Figure]:
    """The keywords are the figures' targets."""
    task, label = TASKS[name], f"16 pure {name.upper()} runs"
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as out:
        cold, _ = _ours("functional-rl, empty cache", name, cache)
        cache_megabytes = megabytes_in(cache)
        _, running = _ours("functional-rl, filled cache", name, cache, out)
        returns = np.mean(list(frl.evaluate(out, eval_env=task.env, episodes=20).values()))
    peer_cold, peer_running = _best_rejax(task)
    yield Figure(f"{label}, after compiling: x rejax", peer_running / running, rejax_compiled)
    yield Figure(f"{label}: x rejax", peer_cold / cold, rejax)
    rltools_cold = rltools_run.whole_seconds(name, task.sizes(), _SEEDS)
    yield Figure(f"{label}: x RLtools", rltools_cold / cold, rltools)
    yield Figure(f"{label}: MB of cache", cache_megabytes, 5, at_most=True)
    # As a cost, since a recorded figure is compared by its ratio.
    is_cost = returns < 0
    yield Figure(f"{label}: {'cost' if is_cost else 'return'} on Gymnasium", abs(returns), score, is_cost)


def td3_pure() -> Iterator[Figure]:
    """Sixteen TD3 seeds for 20k steps of the pure Pendulum."""
    return _against_peers("td3", rejax_compiled=4, rejax=4, rltools=1.5, score=200)


def ppo_pure() -> Iterator[Figure]:
    """Sixteen PPO seeds for 204,800 steps of the pure CartPole."""
    return _against_peers("ppo", rejax_compiled=2, rejax=3, rltools=1, score=450)


def pqn_pure() -> Iterator[Figure]:
    """PQN on PPO's task and batches, at 64x64. Each side's time for its updates includes its simulator's."""
    with tempfile.TemporaryDirectory() as cache:
        cold, _ = _ours("functional-rl, empty cache", "pqn", cache)
        _, running = _ours("functional-rl, filled cache", "pqn", cache)
    peer_cold, peer = _best_rejax(TASKS["pqn"])
    yield Figure("pqn, P=16: x rejax", peer / running, 1.5)
    yield Figure("pqn, P=16, from an empty cache: x rejax", peer_cold / cold, 1.5)


def second_start() -> Iterator[Figure]:
    """A whole run of 4 TD3 seeds with one update, on Gymnasium, which has run before."""
    short = {"pure": False, "steps": 1002, "seeds": 4, "eval_episodes": 1}
    with tempfile.TemporaryDirectory() as cache:
        _ours("empty cache", "td3", cache, **short)
        again = min(_ours("filled cache", "td3", cache, **short)[0] for _ in range(3))
    yield Figure("a run's first update / import torch", again / seconds_to_import_torch(), 3, at_most=True)


def busy_machine() -> Iterator[Figure]:
    """TD3 on Gymnasium beside one busy process: on all threads, and on one."""
    for seeds in (1, 4):
        with tempfile.TemporaryDirectory() as cache:
            run = partial(_ours, name="td3", cache=cache, pure=False, steps=10_000, seeds=seeds)
            for threads in ("", "1"):
                run("filling the cache", threads=threads)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    rounds = [
                        [run(f"{x or 'all'} threads", threads=x)[1] for x in ("", "1")] for _ in range(5)
                    ]
                finally:
                    neighbour.kill()
        every, one = np.median(rounds, 0)
        yield Figure(f"beside a busy process, P={seeds}: all threads / one", every / one, 1.25, at_most=True)
