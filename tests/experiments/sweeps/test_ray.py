import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from functional_rl.experiments.sweeps import cluster
from functional_rl.experiments.sweeps.jobs import Job
from functional_rl.experiments.sweeps.layout import Population
from functional_rl.run.signals import Interruptions

pytest.importorskip("ray")

SWEEP = shlex.split(
    "-m functional_rl sweep td3 --env fragile:Fragile-v0 --steps 40 --warmup 10 --batch-size 4 --seeds 2 "
    "--hidden 4 --hidden 6 --eval-every 20 --eval-episodes 1 --checkpoint-every 10 --no-jit"
)
# The first process to take a 25th step while the file `fuse` exists is killed. While `driver` exists,
# it sends SIGTERM to the process named there, and waits until it is told to save. The forked
# copies that record the environment's behaviour do neither.
FRAGILE = """
import contextlib, os, signal, time
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

IMPORTER = os.getpid()

class Fragile(PendulumEnv):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25 and os.getpid() == IMPORTER:
            with contextlib.suppress(FileNotFoundError):
                os.remove("fuse")
                os.kill(os.getpid(), signal.SIGKILL)
            if os.path.exists("driver"):
                os.kill(int(open("driver").read()), signal.SIGTERM)
                while not signal.getsignal(signal.SIGINT).__self__.pending:
                    time.sleep(0.1)
        return super().step(action)

gym.register("Fragile-v0", Fragile, max_episode_steps=7)
"""
OWN_CLUSTER = """
import pathlib
import gymnasium as gym
import ray
import functional_rl as frl
from functional_rl.experiments.sweeps.cluster import local_cluster

def make_env():
    return gym.make("Pendulum-v1", max_episode_steps=3)

env = make_env()
agent = frl.agents.td3(env.observation_space, env.action_space, hidden=(4,))
tiny = dict(steps=8, warmup=4, eval_episodes=1, jit=False, quiet=True, static={"batch_size": [2, 4]})
pathlib.Path("ray/population-0").mkdir(parents=True)
pathlib.Path("ray/population-0/eval.csv").touch()
with local_cluster(1):
    try:
        frl.sweep(agent, make_env, out="ray", ray="auto", **tiny)
    except frl.InputError as error:
        print("refused:", error)
    print("connected:", ray.is_initialized())
frl.sweep(agent, make_env, out="local", shard="2/2", **tiny)
"""


def run(folder, *command, status=0):
    # Ray keeps a token in the home folder.
    env = {**os.environ, "HOME": str(folder), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def results(out):
    paths = (path for name in ("*.csv", "state.safetensors", "sweep.json") for path in out.rglob(name))
    return {str(path.relative_to(out)): path.read_bytes() for path in paths}


@pytest.mark.slow
def test_a_killed_worker_resumes_and_ends_as_a_local_sweep_does(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    run(tmp_path, sys.executable, *SWEEP, "--out", "local")
    (tmp_path / "fuse").touch()
    printed = run(tmp_path, sys.executable, *SWEEP, "--out", "ray", "--ray", "2")
    assert not (tmp_path / "fuse").exists()
    assert "Resuming from step 20." in printed
    assert len(results(tmp_path / "ray")) == 8
    assert results(tmp_path / "ray") == results(tmp_path / "local")


@pytest.mark.slow
def test_sigterm_lets_the_worker_save(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    noting_its_id = ["sh", "-c", 'echo $$ > driver; exec "$@"', "sh"]
    run(tmp_path, *noting_its_id, sys.executable, *SWEEP, "--out", "ray", "--ray", "1", status=143)
    (tmp_path / "driver").unlink()
    # The signal broke off the 25th step.
    assert "Resuming from step 24." in run(tmp_path, sys.executable, "-m", "functional_rl", "resume", "ray")
    run(tmp_path, sys.executable, *SWEEP, "--out", "local")
    assert results(tmp_path / "ray") == results(tmp_path / "local") != {}


def test_the_users_handler_outlasts_one_that_a_library_sets():
    called = []
    earlier = signal.signal(signal.SIGTERM, own := lambda *_: called.append("user"))
    try:
        with pytest.raises(SystemExit, match="143"), Interruptions() as signals:
            signal.signal(signal.SIGTERM, lambda *_: called.append("library"))
            signals.listen()
            signal.raise_signal(signal.SIGTERM)
        assert called == ["user"] and signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, earlier)


@pytest.mark.slow
def test_any_agent_runs_on_the_callers_cluster_and_one_failure_spares_the_rest(tmp_path):
    printed = run(tmp_path, sys.executable, "-c", OWN_CLUSTER)
    assert re.search("refused: .*population-0 already holds a run", printed)
    assert "connected: True" in printed
    assert results(tmp_path / "ray/population-1") == results(tmp_path / "local/population-1") != {}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_local_cluster_uses_no_address_but_loopback(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    strace = shlex.split("strace -f --seccomp-bpf -o trace -e trace=bind,connect,sendto,sendmsg,sendmmsg")
    run(tmp_path, *strace, sys.executable, *SWEEP, "--out", "ray", "--ray", "2")
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace


@pytest.mark.parametrize("optimizer", [frl.optim.adam(), frl.optim.sgd(momentum=0.9)], ids=["adam", "sgd"])
def test_an_agent_learns_the_same_after_it_was_sent(optimizer):
    box, ones = Box(-1, 1, (1,)), torch.ones(2, 3, 1)
    agent = frl.agents.td3(box, box, hidden=(4,), optimizer=optimizer)
    batch = frl.Transition(ones, ones, ones[..., 0], ones[..., 0] < 0, ones)
    here, there = (
        frl.tree.leaves(each.train_step(each.init(frl.key(0)), batch))
        for each in (agent, pickle.loads(cluster._pack(agent)))
    )
    torch.testing.assert_close(there, here, rtol=0, atol=0)


def test_what_cannot_be_sent_is_named():
    with pytest.raises(frl.InputError, match=r"cannot send .*lock"):
        cluster._pack(threading.Lock())


def test_a_worker_without_the_shared_folder_says_so(tmp_path):
    job = Job(None, Population("population-0", {}, [], 0), tmp_path, "identity", [8], {})
    with pytest.raises(frl.InputError, match="shared file system"):
        cluster._work(job, b"", 1, str(tmp_path), [], True)


@pytest.mark.parametrize(
    ("wanted", "device", "message"),
    [
        (0, "cpu", "at least 1"),
        ("head", "cpu", "HOST:PORT"),
        (2, "cuda:1", "cpu or cuda"),
        (999, "cuda", "a GPU"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(wanted, device, message):
    with pytest.raises(frl.InputError, match=message):
        cluster.resolve(wanted, device)
