"""A user's own algorithm and environment, by commands alone, in a folder outside the checkout."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import functional_rl as frl
from functional_rl import cli
from functional_rl._base.naming import keyword
from tests.run.toys import WALK, Crash, Walk, contents, results, rows, stopped

OAC = Path(__file__).parents[2] / "examples" / "oac.py"
SMALL = "--hidden 8 --model-width 4 --warmup 4 --batch-size 4 --eval-episodes 1"
MINE = """
from __future__ import annotations
from typing import Literal, TYPE_CHECKING
import functional_rl as frl
if TYPE_CHECKING:
    from elsewhere import Unknown

def agent(observations, actions, width: int = 4, *, layers=(2, 3), scale: float | None = None, note="a",
          mode: Literal["x", "y"] = "x", on: bool = False, part: Unknown = None, critic_loss=frl.ops.mse):
    agent.given = dict(width=width, layers=layers, scale=scale, note=note, mode=mode, on=on)
    agent.given["critic_loss"] = critic_loss
    return frl.agents.td3(observations, actions, hidden=[width])

@frl.agents.variant(frl.agents.td3, policy_delay=1)
def derived(observation_space, action_space, *, own: float = 1.0, **options):
    return frl.agents.td3(observation_space, action_space, **options)

def required(observations, actions, *, width: int): ...
def clashing(observations, actions, *, steps: int = 1): ...
def nothing(observations, actions): ...
def alone(width=3): ...
"""
TINY = f"--env {WALK} --steps 6 --warmup 4 --batch-size 2 --eval-episodes 1 --no-jit"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(OAC, tmp_path)
    Path("mine.py").write_text(MINE)

    def command(line, status=0):
        found, (shown, errors) = cli.main(line.split()), capsys.readouterr()
        assert found == status, errors
        return errors if status else shown

    yield command
    for name in ("oac", "mine"):
        sys.modules.pop(name, None)


def sweep_evaluate_and_export(command, flags):
    command(f"sweep oac:oac {flags} --env-kwargs g=5 --env-kwargs g=10.0 --keep-best --out sweep")
    assert {x["env_kwargs"] for x in rows(Path("sweep/eval.csv"))} == {"g=5", "g=10.0"}
    assert "Pendulum-v1 g=10.0" in command("report sweep --metric model_loss --plot curves.pdf")
    assert "return_std" in command("evaluate sweep --episodes 2 --best")
    command("export sweep --member 1 --best --to policy.pt2")
    assert torch.export.load("policy.pt2").module()(torch.zeros(5, 3)).shape == (5, 1)


def test_the_tutorials_algorithm_gets_all_that_a_built_in_one_does(command):
    flags = f"--env Pendulum-v1 {SMALL} --steps 12 --log-every 4 --checkpoint-every 5 --no-jit"
    command(f"train oac:oac {flags} --optimism 1 4 --out whole")
    with stopped(8, Crash):
        command(f"train oac:oac {flags} --optimism 1 4 --out pieces")
    command("resume pieces")
    assert results(Path("pieces")) == results(Path("whole"))
    sweep_evaluate_and_export(command, flags)


@pytest.mark.slow
def test_the_same_compiled_and_killed_in_processes_of_its_own(command):
    def start(line):
        return subprocess.Popen(
            [sys.executable, "-m", "functional_rl", *line.split()], stdout=subprocess.PIPE, text=True
        )

    def run(line):
        shown = (process := start(line)).communicate()[0]
        assert process.returncode == 0
        return shown

    flags = f"--env Pendulum-v1 {SMALL} --steps 3000 --log-every 100 --checkpoint-every 700"
    run(f"train oac:oac {flags} --seeds 2 --out whole")
    process, log = start(f"train oac:oac {flags} --seeds 2 --out pieces"), Path("pieces/metrics.csv")
    while process.poll() is None and not (log.exists() and ",1000," in log.read_text()):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9 and "Resuming from step" in run("resume pieces")
    assert results(Path("pieces")) == results(Path("whole"))
    sweep_evaluate_and_export(run, flags)


def test_keywords_become_flags_and_are_stored(command):
    command(
        f"train mine:agent {TINY} --width 5 --layers 7 --scale 2 --mode y --on --critic-loss huber --out run"
    )
    wanted = {"width": 5, "layers": (7,), "scale": 2.0, "note": "a", "mode": "y", "on": True}
    command("resume run --steps 8")
    assert sys.modules["mine"].agent.given == {**wanted, "critic_loss": frl.ops.huber}
    stored = json.loads(Path("run/run.json").read_text())["recipe"]
    assert stored == {
        "algorithm": "mine:agent",
        "arguments": {**wanted, "layers": [7], "critic_loss": "huber"},
    }


def test_a_variant_inherits_its_bases_flags_and_a_run_takes_a_file(command):
    text = (
        f'algorithm = "mine:derived"\nenv = "{WALK}"\nsteps = 6\nhidden = [3]\nown = 2\nlr = [1e-3, 1e-2]\n'
    )
    Path("run.toml").write_text(
        text + 'wrappers = ["TimeLimit max_episode_steps=2"]\n[env_kwargs]\nmax_episode_steps = 9'
    )
    command("train run.toml --warmup 4 --no-jit --num-critics 3 --target-noise-clip 1e-1 --out run")
    stored = json.loads(Path("run/run.json").read_text())
    given = {"own": 2, "hidden": [3], "num_critics": 3}
    assert stored["recipe"]["arguments"] == given | {"policy_delay": 1, "critic_only": []}
    assert stored["options"]["env_kwargs"] == {"max_episode_steps": 9} and len(stored["members"]) == 2
    assert {x["episode_length"] for x in rows(Path("run/metrics.csv"))} == {"2"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent:agent", "cannot import absent:agent"),
        ("mine.py:agent", "Leave out .py"),
        ("mine:agnet", "has no function agnet"),
        ("mine:required", "needs its argument width"),
        ("mine:clashing", "keyword steps of mine:clashing is taken"),
        ("mine:nothing", "must return an Agent, got a NoneType"),
        ("mine:alone", "must take (observation_space, action_space"),
        ("mine:agent --widht 3", "unknown setting 'widht'"),
        ("td3 --env-kwargs g", "expected NAME=VALUE"),
        ("td3 --env-kwargs g = 5", "expected NAME=VALUE"),
        ("several.toml", "functional-rl sweep takes several"),
    ],
)
def test_bad_input_is_named(command, line, message):
    Path("several.toml").write_text('algorithm = "td3"\nn_step = [1, 2]')
    assert message in command(f"train {line} {TINY} --out run", 2) and not Path("run").exists()


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("5", 5),
        ("-1e-3", -0.001),
        ("true", True),
        ("False", False),
        ("None", None),
        ("(1,2)", [1, 2]),
        ("a=b", "a=b"),
    ],
)
def test_a_value_is_read_as_json_or_python_or_text(word, value):
    assert repr(keyword(f"x={word}")) == repr(("x", value))


def test_a_sweep_of_the_users_keywords_runs_in_shards(command):
    grid = "--width 2 3 --env-kwargs max_episode_steps=2 max_episode_steps=3"
    for shard in (1, 2):
        command(f"sweep mine:agent {TINY} {grid} --shard {shard}/2 --out s")
    assert len({(x["width"], x["env_kwargs"]) for x in rows(Path("s/eval.csv"))}) == 4
    assert "finished" in command("resume s --steps 8")


class Drawn(Walk):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return np.full((4, 4, 3), 40 * self.left, np.uint8)


if "Drawn-v0" not in gym.registry:
    gym.register("Drawn-v0", Drawn, disable_env_checker=True)


def test_evaluate_plays_new_common_episodes_records_one_and_changes_nothing(command):
    command(f"train td3 {TINY} --hidden 4 --env tests.cli.test_own_algorithm:Drawn-v0 --seeds 2 --out run")
    before, run, returns = contents(Path("run")), frl.load_run("run"), frl.evaluate("run", episodes=12)
    with frl.envs.Environments(WALK, [2**15 - 1] * 2, num_envs=10, evaluation=True) as envs:
        expected = frl.envs.evaluate(frl.population(run.agent).act, run.state, envs, 12)
    np.testing.assert_array_equal(list(returns.values()), expected)
    assert f"{expected[1].mean():.6g}" in command("evaluate run --episodes 12 --member 1 --video one.gif")
    with Image.open("one.gif") as video:
        assert 3 <= video.n_frames <= 5
    assert contents(Path("run")) == before
    for flags, message in [
        ("--best", "keep_best"),
        ("--member 5", "only members 0-1"),
        ("--video one.gif", "exists"),
        (f"--video two.gif --env {WALK}", "render_mode"),
        ("--episodes 10000000000", "at most"),
    ]:
        assert message in command(f"evaluate run {flags}", 2)
