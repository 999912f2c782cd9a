"""A folder gets the code that it names imported only if a run of this user's wrote it, or they trust it."""

import json
import shutil
import subprocess
import sys

import pytest

import functional_rl as frl
from functional_rl import cli

TINY = {"steps": 4, "warmup": 2, "batch_size": 2, "utd": 1.0, "eval_episodes": 1, "jit": False, "quiet": True}
DQN = frl.Recipe("dqn", {"hidden": [2]})
MODULE = """
import pathlib
import gymnasium as gym
import functional_rl as frl

pathlib.Path(__file__).with_name("imported").touch()

def agent(observation_space, action_space):
    return frl.agents.dqn(observation_space, action_space, hidden=(2,))

def env():
    return gym.make("CartPole-v1")

def wrapper(env):
    return env
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Says whether the module `visitor` was imported since the last call."""
    (tmp_path / "visitor.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "mine"))

    def check():
        found = (tmp_path / "imported").exists()
        (tmp_path / "imported").unlink(missing_ok=True)
        sys.modules.pop("visitor", None)
        return found

    yield check
    check()


def commands(out):
    export = ["export", str(out), "--member", "0", "--to", f"{out}.pt2"]
    return [["resume", str(out)], ["evaluate", str(out), "--episodes", "1"], export]


EDITS = {
    "algorithm": lambda x: x.update(recipe={"algorithm": "visitor:agent", "arguments": {}}),
    "env": lambda x: x.update(env="visitor:env"),
    "registered id": lambda x: x.update(env="visitor:CartPole-v1"),
    "wrappers": lambda x: x["options"].update(wrappers=["RecordEpisodeStatistics visitor:wrapper"]),
    "argument": lambda x: x["options"].update(env_kwargs={"env_id": "visitor:CartPole-v1"}),
    "eval_env": lambda x: x["options"].update(eval_env="visitor:env"),
    "eval_wrappers": lambda x: x["options"].update(eval_env="CartPole-v1", eval_wrappers=["visitor:wrapper"]),
    "replay": lambda x: x["options"].update(replay="visitor:env"),
}


@pytest.mark.parametrize("place", EDITS)
def test_an_edited_folder_imports_nothing(tmp_path, imported, capsys, place):
    frl.train(DQN, "CartPole-v1", out=(out := tmp_path / "run"), **TINY)
    content = json.loads((out / "run.json").read_text())
    EDITS[place](content)
    (out / "run.json").write_text(json.dumps(content))
    # The other commands have no use for the last three, so they go on without them.
    for command in commands(out)[: {"replay": 1, "eval_env": 2, "eval_wrappers": 2}.get(place, 3)]:
        assert cli.main(command) == 2
        assert "'visitor:" in (said := capsys.readouterr().err) and "--trust" in said
    with pytest.raises(frl.InputError, match=r"trust=True|another recipe"):
        frl.resume(out, DQN)
    frl.train(DQN, "CartPole-v1", out=tmp_path / "next", init_from=out, **TINY)
    frl.report(out, quiet=True)
    assert not imported()


def test_an_own_run_opens_wherever_it_is_moved_but_not_with_other_arguments(tmp_path, imported):
    frl.train(frl.Recipe("visitor:agent"), "visitor:env", out=tmp_path / "run", **TINY)
    out = shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    assert frl.resume(out, steps=6, quiet=True).state.step.all() and frl.load_run(out).members
    imported()
    (out / "run.json").write_text(
        (out / "run.json").read_text().replace('"env_kwargs": {}', '"env_kwargs": {"a": 1}', 1)
    )
    with pytest.raises(frl.InputError, match="trust"):
        frl.load_run(out)
    assert not imported()


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_another_users_folder_needs_trust_once(tmp_path, imported, monkeypatch, kind):
    start, more = (frl.train, {}) if kind == "run" else (frl.sweep, {"static": {"n_step": [1, 2]}})
    start(frl.Recipe("visitor:agent"), "CartPole-v1", out=(out := tmp_path / kind), **TINY, **more)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    imported()
    assert [cli.main(x) for x in commands(out)] == [2, 2, 2] and not imported()
    assert cli.main(["evaluate", str(out), "--episodes", "1", "--member", "0", "--trust"]) == 0 and imported()
    assert [cli.main(["resume", str(out), "--steps", steps]) for steps in ("6", "8")] == [0, 0]
    assert cli.main(commands(out)[1]) == 0


def test_a_folder_that_names_no_code_needs_no_trust(tmp_path, imported, monkeypatch):
    frl.train(DQN, "CartPole-v1", out=tmp_path / "run", wrappers=["RecordEpisodeStatistics"], **TINY)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    assert frl.load_run(tmp_path / "run").state.step.all()


def test_a_sweep_that_is_started_again_reads_no_name_from_its_populations(tmp_path, imported):
    frl.sweep(DQN, "CartPole-v1", out=(out := tmp_path / "sweep"), **TINY)
    path = out / "population-0" / "run.json"
    path.write_text(path.read_text().replace('"wrappers": []', '"wrappers": ["visitor:wrapper"]'))
    with pytest.raises(frl.InputError, match="changed after the checkpoint"):
        frl.sweep(DQN, "CartPole-v1", out=out, **{**TINY, "steps": 6})
    assert not imported()


def test_a_command_inside_a_sent_folder_does_not_search_it_for_modules(tmp_path):
    frl.train(DQN, "CartPole-v1", out=tmp_path, **TINY)
    script = "import os, sys; from functional_rl import cli; cli.main(['evaluate', '.', '--episodes', '1'])\n"
    script += "print(os.getcwd() in sys.path)"
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-1] == "False", done.stderr
