"""A run folder of each released format must stay readable.

`python -m tests.run.test_formats tests/run/format-2` made four folders, and `tests.run.stored_code` the rest
of that format and of format 3. Once a format is released,
never make its folder again: add one for the next format. The first release wrote `format-1`, and in
`format-1-kinds` one run of each other kind. Every run was stopped at step 14 of 16.
"""

import dataclasses
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import cli
from functional_rl.experiments.sweeps import record
from functional_rl.run import options
from tests.run import stored_code
from tests.run.toys import WALK, Crash, columns, rows, stopped, train

STORED = Path(__file__).with_name("format-1")
pytestmark = pytest.mark.filterwarnings("ignore:the (versions|threads) were", "error:.*could not be restored")


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def test_format_1_loads(out):
    run = frl.load_run(out, trust=True)
    assert run.state.step.tolist() == [4, 4]
    assert frl.population(run.agent).act(run.state, torch.ones(2, 3, 2)).isfinite().all()


def test_format_1_resumes_and_extends(out, capsys):
    result = frl.resume(out, steps=20, trust=True)
    assert "Resuming from step 14." in capsys.readouterr().out
    assert result.state.step.tolist() == [12, 12] and np.isfinite(result.returns).all()
    assert (out / "eval.csv").read_bytes().startswith((STORED / "eval.csv").read_bytes())
    assert [x["step"] for x in rows(out / "eval.csv")] == ["12", "12", "20", "20"]


@pytest.mark.parametrize("kind", ["on-policy", "population-based", "offline", "sweep"])
def test_each_kind_of_format_1_loads_reports_exports_and_resumes(tmp_path, kind, capsys):
    out = shutil.copytree(STORED.with_name("format-1-kinds") / kind, tmp_path / kind)
    run, data = out / "population-0" if kind == "sweep" else out, []
    if kind == "offline":
        np.savez(tmp_path / "data.npz", **columns())
        data = ["--dataset", str(tmp_path / "data.npz")]
    before = (run / "eval.csv").read_bytes()
    commands = [
        ["report", "--plot", str(tmp_path / "curves.svg")],
        ["export", "--member", "0", "--to", str(tmp_path / "policy.pt2"), "--trust", *data],
        ["evaluate", "--episodes", "2", *data],
        ["resume", "--steps", "20", *data],
    ]
    assert [cli.main([name, str(out), *flags]) for name, *flags in commands] == [0] * 4
    assert frl.load_run(run, dataset=data[1] if data else None).state.step.all()
    assert "Resuming from step 14." in capsys.readouterr().out
    assert (run / "eval.csv").read_bytes().startswith(before) and rows(out / "eval.csv")[-1]["step"] == "20"


def test_format_1_resumes_twice_as_it_does_once(out, tmp_path):
    once = frl.resume(shutil.copytree(STORED, tmp_path / "once"), steps=24, trust=True, quiet=True)
    frl.resume(out, steps=18, quiet=True)
    frl.testing.assert_trees_close(frl.resume(out, steps=24, quiet=True).state, once.state, rtol=0, atol=0)


def test_an_argument_from_a_later_release_is_no_change_of_a_sweep(tmp_path):
    arguments = {"steps": 4, "warmup": 2, "batch_size": 2, "jit": False, "eval_episodes": 1, "quiet": True}
    frl.sweep(frl.Recipe("sac", {"hidden": [2]}), WALK, out=tmp_path, **arguments)
    stored = record.read(tmp_path)
    del stored["definitions"][0]["actor_rate"]
    record.write(tmp_path, stored)
    assert cli.main(["resume", str(tmp_path), "--steps", "6"]) == 0


def test_an_option_from_a_later_release_is_no_change_of_settings(out, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(options.RunOptions):
        novelty: bool = False

    monkeypatch.setattr(options, "RunOptions", Later)
    with stopped(16, Crash):
        frl.resume(out, quiet=True, trust=True)
    assert frl.resume(out, quiet=True).state.step.tolist() == [8, 8]


FORMAT_2 = {
    "pure": ("td3", "frl/Pendulum-v1", {"prioritized": True, "n_step": 2, "settings": {"gravity": 5.0}}),
    "frames": (
        "dqn",
        "benchmarks.tasks:Catch-v0",
        {"wrappers": ["tests.run.test_formats:enlarged"], "seeds": 1},
    ),
    "goals": ("ddpg", "tests.data.test_hindsight:Tagged", {"her": True, "normalize_rewards": True}),
    "players": (
        "recurrent-ppo",
        "tests.envs.test_teams:Relay",
        {"action_masks": True, "env_kwargs": {"masks": True}},
    ),
}


def enlarged(env):
    """Large enough for its frames to be kept apart, and too flat for convolutions, whose weights are many."""
    space = gym.spaces.Box(0, 255, (1, 1, 1, 2, 160), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda x: np.tile(x.ravel(), 2).reshape(space.shape), space)


@pytest.mark.parametrize("kind", FORMAT_2)
def test_each_kind_of_format_2_loads_and_resumes(tmp_path, kind, capsys):
    out = shutil.copytree(STORED.with_name("format-2") / kind, tmp_path / kind)
    before, updates = (out / "eval.csv").read_bytes(), frl.load_run(out, trust=True).state.step
    result = frl.resume(out, steps=20)
    # A pure run stops at the end of its compiled block.
    assert f"Resuming from step {16 if kind == 'pure' else 14}." in capsys.readouterr().out
    assert updates.all() and (result.state.step > updates).all() and np.isfinite(result.returns).all()
    assert (out / "eval.csv").read_bytes().startswith(before)


LATER = {
    "format-2": ["overlap", "own-replay", "squashed-twice", "unflagged", "sweep"],
    "format-3": ["own-sac", "own-ppo", "sweep"],
}


@pytest.mark.parametrize("path", [f"{format}/{kind}" for format, kinds in LATER.items() for kind in kinds])
def test_a_folder_of_the_users_own_code_opens_and_resumes_with_one_trust(tmp_path, path, capsys):
    out, more = shutil.copytree(STORED.parent / path, tmp_path / "run"), []
    if path.endswith("unflagged"):
        np.savez(tmp_path / "data.npz", **stored_code.unflagged())
        more = ["--dataset", str(tmp_path / "data.npz")]
    more += ["--env-kwargs", "api_key=another"] * path.endswith("own-sac")
    evaluate, before = ["evaluate", str(out), "--episodes", "1", *more], rows(out / "eval.csv")
    assert [cli.main(evaluate), cli.main([*evaluate, "--trust"])] == [2, 0]
    assert [cli.main(["resume", str(out), "--steps", steps, *more]) for steps in ("20", "24")] == [0, 0]
    assert "Resuming from step 20." in capsys.readouterr().out
    after = rows(out / "eval.csv")
    assert [x["return"] for x in after[: len(before)]] == [x["return"] for x in before]
    assert after[-1]["step"] == "24"
    if path.endswith("sweep"):  # Its wrapper clips every reward to 0, and a column keeps its meaning.
        assert (float(after[-1]["return"]) == 0) == path.startswith("format-2")


if __name__ == "__main__":
    for kind, (name, env, own) in FORMAT_2.items():
        is_on_policy = name == "recurrent-ppo"
        recipe = frl.Recipe(
            name, {"hidden": [2], **({"memory_size": 2, "epochs": 1} if is_on_policy else {})}
        )
        loop = {"rollout_steps": 2} if is_on_policy else {"warmup": 8, "batch_size": 2}
        with stopped(14):
            train(
                Path(sys.argv[1], kind), recipe, env, steps=16, checkpoint_every=10, num_envs=2, **loop, **own
            )
        Path(sys.argv[1], kind, ".lock").unlink(missing_ok=True)
