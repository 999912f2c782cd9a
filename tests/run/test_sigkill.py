"""Compiled runs of the command, killed again and again, end as if nothing had happened.

To debug it quickly: FRL_KILLS=3 FRL_KILL_FLAGS=--no-jit pytest -m slow -s tests/run/test_sigkill.py
"""

import multiprocessing
import os
import random
import signal
import sys
from unittest import mock

import numpy as np
import pytest

from functional_rl import cli
from functional_rl.run.display import Display
from functional_rl.run.store.checkpoints import Checkpoints
from tests.run.toys import columns, results

KILLS = int(os.environ.get("FRL_KILLS", 20))
WARMUP, PERIOD = 20, 16
STEPS = WARMUP + 30 * KILLS + 4 * PERIOD
SHARED = (
    f"--steps {STEPS} --seeds 2 --hidden 8 --batch-size 8 --checkpoint-every {PERIOD} --log-every 10 "
    f"--eval-every 50 --eval-episodes 1 {os.environ.get('FRL_KILL_FLAGS', '')}"
)
RUNS = {
    "td3-hopper": f"td3 --env Hopper-v5 --warmup {WARMUP}",
    "sac-prioritized": f"sac --env Pendulum-v1 --warmup {WARMUP} --prioritized --n-step 3 --replay-size 150",
    "ppo": "ppo --env CartPole-v1 --num-envs 2 --rollout-steps 10 --epochs 2 --normalize-observations",
    "td3-pure": f"td3 --env frl/Pendulum-v1 --warmup {WARMUP} --gravity 5 10 --replay-size 150",
    "ppo-pure": "ppo --env frl/CartPole-v1 --num-envs 2 --rollout-steps 10 --epochs 2",
    "recurrent-ppo": "recurrent-ppo --env CartPole-v1 --memory-size 4 --num-envs 2 --rollout-steps 10 "
    "--epochs 2",
    "recurrent-dqn": f"recurrent-dqn --env frl/CartPole-v1 --memory-size 4 --warmup {WARMUP} "
    "--replay-size 150",
    "iql": "iql --env Pendulum-v1 --dataset {dataset}",
    "pbt": f"td3 --env Pendulum-v1 --warmup {WARMUP} --pbt-every 40 --lr 1e-4 1e-2",
}
FILE_CALLS = {"open", "BufferedWriter.write", "BufferedWriter.flush", "fsync", "replace", "unlink"}
# Which calls count, and the most that pass: inside a checkpoint's file, anywhere, or around its files.
MOMENTS = [({"BufferedWriter.flush"}, 3), (None, 5000), (FILE_CALLS, 30), (None, 5000)]


def attempt(argv, moment, reached):
    """Run the command. From step `moment[0]` on, count `moment[1]` calls, and die by SIGKILL.

    Counting calls, where a clock would not, gives the same moments on any machine.
    """
    step, calls, names = moment
    writing = False

    def count(frame, event, function):
        nonlocal calls, writing
        writing |= frame.f_code is Checkpoints.write.__code__
        calls -= names is None or (writing and event == "c_call" and function.__qualname__ in names)
        if calls == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def progress(display, now):
        reached.value = now
        if now >= step:
            sys.setprofile(count)

    with mock.patch.object(Display, "progress", progress):
        sys.exit(cli.main(argv))


def launch(argv, moment=(STEPS + 1, 0, None)):
    """Return the exit status and the last step. Each process is forked from one that has only imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["functional_rl.cli.train", "pytest"])
    reached = context.RawValue("q")
    process = context.Process(target=attempt, args=(argv, moment, reached))
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode, reached.value


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_killed_at_random_moments_ends_with_the_same_bytes(tmp_path, name):
    if "Hopper" in RUNS[name]:
        pytest.importorskip("mujoco")
    np.savez(tmp_path / "data.npz", **columns(500, observations=3))
    words = [word.format(dataset=tmp_path / "data.npz") for word in f"train {RUNS[name]} {SHARED}".split()]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert launch([*words, "--out", str(whole)]) == (0, STEPS)

    draw, argv, torn = random.Random(name), [*words, "--out", str(killed)], 0
    for index, step in enumerate(sorted(draw.sample(range(WARMUP + 4, STEPS - 4 * PERIOD), KILLS))):
        names, most = MOMENTS[index % len(MOMENTS)]
        status, reached = launch(argv, (step, draw.randint(1, most), names))
        assert status == -signal.SIGKILL and step <= reached < STEPS
        torn += any(killed.glob("checkpoint/*.partial"))
        argv = ["resume", str(killed)]
    assert launch(argv) == (0, STEPS)

    print(f"{name}: {KILLS} kills, of which {torn} left a checkpoint's file unfinished")
    assert torn >= KILLS / len(MOMENTS)
    assert results(killed) == results(whole)
    assert b"nan" not in results(whole)["eval.csv"]
