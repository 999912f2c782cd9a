import json
import os
import subprocess
from pathlib import Path

import pytest

import functional_rl as frl
from functional_rl.cli import main, sweep

EXAMPLES = Path(__file__).parents[2] / "examples"
BASE = 'algorithm = "td3"\nenv = "Pendulum-v1"\nsteps = 8\n'
TINY = "td3 --env Pendulum-v1 --steps 8 --warmup 6 --batch-size 4 --eval-episodes 1 --no-jit"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parsed(monkeypatch):
    """The arguments that a file and flags give to frl.sweep."""
    calls = []
    monkeypatch.setattr(sweep, "sweep", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr(sweep, "exit_status", lambda result: 0)

    def parse(words, text=""):
        Path("s.toml").write_bytes(text.encode())
        assert main(["sweep", *words.split()]) == 0
        return calls.pop()

    return parse


def test_flags_and_a_file_say_the_same(parsed):
    text = BASE + "lr = [1e-3, 1]\nhidden = [[4, 4], [8]]\nbatch-size = [4, 8]\nprioritized = [true, false]"
    words = "--lr 1e-3 --lr 1 --hidden 4 4 --hidden 8 --batch-size 4 8 --prioritized --no-prioritized"
    assert (
        parsed("s.toml --out o", text)
        == parsed("--out o s.toml", "\ufeff" + text.replace("\n", "\r\n").replace("= 8", "= 8e0"))
        == parsed(f"td3 --env Pendulum-v1 --steps 8 {words} --out o")
        == {
            "agent": frl.Recipe("td3"),
            "env": "Pendulum-v1",
            "steps": 8,
            "out": "o",
            "settings": {"lr": [1e-3, 1.0]},
            "static": {"hidden": [[4, 4], [8]], "batch_size": [4, 8], "prioritized": [True, False]},
        }
    )


def test_flags_win_over_the_file(parsed):
    text = BASE + 'lr = [1, 2]\nhidden = [4, 4]\nn_step = [1, 3]\nout = "a"\nmemory = "1GB"'
    given = parsed("s.toml sac --lr 3 --n-step 2 --out td3 --ray 2", text)
    assert given["agent"] == frl.Recipe("sac", {"hidden": [4, 4]})
    assert (given["settings"], given["static"], given["n_step"]) == ({"lr": [3]}, {}, 2)
    assert (given["out"], given["memory"], given["ray"]) == ("td3", "1GB", 2)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (BASE + "gama = 0.9", "", "Did you mean 'gamma'"),
        (BASE + "batchsize = [4, 8]", "", "Did you mean 'batch_size'"),
        (BASE + "hiden = [[4], [8]]", "", "Did you mean 'hidden'"),
        (BASE.replace("steps", "step"), "", "Did you mean 'steps'"),
        (BASE.replace("algorithm", "algorithms"), "", "Did you mean 'algorithm'"),
        (BASE, "--optimiser adam", "Did you mean 'optimizer'"),
        (BASE, "--lr", "--lr needs one or more numbers"),
        (BASE.replace("steps = 8", ""), "", "needs --steps"),
        (BASE + 'lr = "1e-3"', "", "lr must be a number"),
        (BASE + "lr = true", "", "lr must be a number"),
        (BASE + "lr = []", "", "one or more"),
        (BASE + "hidden = [4, [4]]", "", "hidden must be a list of whole numbers"),
        (BASE + "seeds = [1, 2]", "", "it is a count"),
        (BASE + "n_step = 1\nn-step = 2", "", "twice"),
        (BASE + "[grid]\nlr = 1", "", "'grid' is a table"),
        (BASE + "lr = 0,001", "", "line 4"),
        (BASE + "lr =\xa01", "", r"'lr =\xa01'"),
        ("# nothing", "", "s.toml is empty"),
        pytest.param(BASE + "#" * 1_000_000, "", "larger than 1 MB", id="large"),
        (BASE + '"\\u001b[2J" = 1', "", r"'\x1b[2J'"),
    ],
)
def test_a_bad_file_or_flag_names_the_cause(capsys, text, words, message):
    Path("s.toml").write_text(text)
    assert main(["sweep", "s.toml", "--out", "out", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_example_prints_its_plan_and_writes_nothing(capsys):
    assert main(["sweep", str(EXAMPLES / "sweep.toml"), "--out", "out", "--dry-run"]) == 0
    assert "Members: 48. Populations: 4." in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_resume_keeps_to_the_shards_that_were_started_and_extends(capsys):
    words = [*TINY.split(), "--hidden", "4", "--hidden", "5", "--out", "out"]
    assert main(["sweep", *words, "--shard", "2/2"]) == 0
    assert main(["resume", "out"]) == 0
    assert "1 of 2 populations are left" in capsys.readouterr().out
    assert not Path("out/population-0").exists()
    assert main(["resume", "out", "--shard", "1/1", "--steps", "10"]) == 0
    assert json.loads(Path("out/sweep.json").read_text())["steps"] == [8, 10]
    assert Path("out/eval.csv").read_text().splitlines()[-1].startswith("1,0,10,")
    assert main(["resume", "out/population-0", "--shard", "1/2"]) == 2


def test_the_slurm_script_gives_each_task_its_shard(tmp_path, parsed):
    command = tmp_path / "functional-rl"
    command.write_text('#!/bin/sh\necho "$OMP_NUM_THREADS" "$@"\n')
    command.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_ARRAY_TASK_ID": "3", "SLURM_CPUS_PER_TASK": "2"}
    printed = subprocess.check_output(["bash", EXAMPLES / "sweep.slurm", "s.toml", "o"], env=env, text=True)
    threads, name, words = printed.split(maxsplit=2)
    assert (threads, name, parsed(words, BASE)["shard"]) == ("2", "sweep", "3/4")
