"""The real command meets a fault, ends with a short message, and resumes to the bytes of a whole run."""

import os
import resource
import shlex
import signal
import subprocess
import sys
import time

import gymnasium as gym
import psutil
import pytest

import functional_rl as frl
from functional_rl import cli
from functional_rl.envs.host.environments import SEEDS_PER_STREAM
from functional_rl.run import display
from tests.run.toys import Walk, results, rows, stopped, toy, train

COMMAND = (
    "train ddpg --env tests.run.test_faults:Fragile-v0 --hidden 4 --seeds 2 --steps 24 --warmup 4 "
    "--batch-size 2 --eval-every 12 --eval-episodes 1 --log-every 6 --checkpoint-every 8 --no-jit"
)


class Fragile(Walk):
    """The second member's fails in the way that FRL_FAULT names, at its step 11 or in its evaluation."""

    stream, steps = None, 0

    def reset(self, *, seed=None, options=None):
        self.stream = self.stream if seed is None else seed // SEEDS_PER_STREAM
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        fault = os.environ.get("FRL_FAULT")
        if fault == "endless" and self.stream == 3:
            self.left += 1
            if self.steps == 100:
                print("waiting", flush=True)
        elif (self.stream, self.steps) == (2, 11):
            self.fail(fault)
        return super().step(action)

    def fail(self, fault):
        if fault == "raises":
            raise ZeroDivisionError("the solver failed")
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        if fault == "stuck":
            print("waiting", flush=True)
            time.sleep(1000)


gym.register("Fragile-v0", Fragile, disable_env_checker=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert cli.main([*COMMAND.split(), "--out", str(out)]) == 0
    return results(out)


@pytest.mark.parametrize(
    ("fault", "flags", "sent", "status", "message"),
    [
        ("raises", "", None, 1, "member 1 failed after step 10: ZeroDivisionError: the solver failed"),
        ("raises", "--workers 1", None, 1, "member 1 failed after step 10: ZeroDivisionError"),
        (
            "dies",
            "--workers 2",
            None,
            1,
            "member 1 failed after step 10: its worker process ended by signal 9",
        ),
        ("stuck", "", signal.SIGTERM, 143, "Saved at step 10"),
        ("stuck", "--env-workers", signal.SIGINT, 130, "Saved at step 10"),
        ("endless", "--eval-max-steps 1000000000", signal.SIGTERM, 143, "Saved at step 12"),
        ("full", "", None, 1, "File too large"),
    ],
)
@pytest.mark.slow_unless("^(raises--None|full|stuck--15)")
def test_a_fault_ends_the_command_and_loses_nothing(tmp_path, whole, fault, flags, sent, status, message):
    out = tmp_path / "my run"
    with subprocess.Popen(
        [sys.executable, "-m", "functional_rl", *COMMAND.split(), *flags.split(), "--out", out],
        env={**os.environ, "FRL_FAULT": fault},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            children = []
            if sent:
                assert "waiting\n" in iter(process.stdout.readline, "")
                children = psutil.Process(process.pid).children(recursive=True)
                process.send_signal(sent)
            said = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == status and message in said and len(said.splitlines()) <= 5, said
    assert not any(child.is_running() for child in children) and bool(children) == (sent == signal.SIGINT)
    assert cli.main(shlex.split(said.split("functional-rl ")[-1].splitlines()[0])) == 0
    assert results(out) == whole


def test_in_python_the_environments_own_error_is_raised_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setenv("FRL_FAULT", "raises")
    with pytest.raises(ZeroDivisionError, match=r"(?s)member 1 failed after step 10.*Saved at step 10"):
        train(tmp_path, env=Fragile)


def test_a_stuck_step_of_an_eager_overlapped_run_can_be_left(tmp_path):
    class Stuck(Fragile):
        def fail(self, fault):
            signal.raise_signal(signal.SIGTERM)
            raise AssertionError("the step went on")

    with pytest.raises(SystemExit):
        train(tmp_path, env=Stuck, overlap=2)


def test_an_episode_without_a_time_limit_is_cut_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="cut at 7 steps"):
        recipe = frl.Recipe("dqn", {"hidden": [4]})
        result = train(
            tmp_path, recipe, "CliffWalking-v1", steps=2, warmup=2, eval_max_steps=7, eval_episodes=12
        )
    assert set(result.returns) <= {-7, -700, -106, -205, -304, -403, -502, -601}


def test_a_long_evaluation_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(display, "_SILENT_SECONDS", 0)
    train(tmp_path, frl.Recipe("ddpg", {"hidden": [2]}), "Pendulum-v1", steps=1, warmup=0, quiet=False)
    assert "Still evaluating: 128 steps so far" in capsys.readouterr().out


def test_a_log_that_a_spreadsheet_saved_has_a_way_forward(tmp_path):
    train(tmp_path / "whole")
    with stopped(14):
        train(out := tmp_path / "pieces")
    (out / "eval.csv").write_bytes((out / "eval.csv").read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(frl.InputError, match="Rename or remove it"):
        frl.resume(out, toy(), quiet=True)
    (out / "eval.csv").rename(out / "mine.csv")
    frl.resume(out, toy(), quiet=True)
    assert results(out) == results(tmp_path / "whole") and len(rows(out / "mine.csv")) == 2


def test_a_lock_left_by_a_dead_machine_has_a_way_forward(tmp_path, monkeypatch):
    import filelock

    with stopped(14):
        train(out := tmp_path / "my run")
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (out / ".lock").write_text("1\nanother-machine\n")
    with pytest.raises(frl.InputError, match="another process") as caught:
        frl.resume(out, toy(), quiet=True)
    subprocess.run(str(caught.value).split("then: ")[1], shell=True, check=True)
    assert frl.resume(out, toy(), quiet=True).state.step.tolist() == [20, 20]


def test_a_replay_on_disk_reserves_its_space(tmp_path):
    def look(*_):
        mapped = [x.path for x in psutil.Process().memory_maps() if str(tmp_path) in x.path]
        files = [f"/proc/self/fd/{x}" for x in os.listdir("/proc/self/fd")]
        found.extend(
            os.stat(x) for x in files if os.path.exists(x) and os.readlink(x).startswith(tuple(mapped))
        )
        return True

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    found = []
    train(tmp_path / "run", steps=100_000, replay_dir=tmp_path / "rows", on_evaluation=look)
    assert found and all(512 * x.st_blocks >= x.st_size >= 200_000 for x in found)
