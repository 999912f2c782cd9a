"""Unlike tasks and changed code stay apart, true repeats pool, and no credential is shown."""

import functools
import json
import shutil
import sys

import gymnasium as gym
import pytest

import functional_rl as frl
from functional_rl.run.outline import hashed
from tests.experiments.reports.test_reports import write
from tests.run.toys import WALK, Walk, train

SECRET = "not-a-real-key"
TINY = {"warmup": 4, "batch_size": 2}


class Paying(Walk):
    def __init__(self, factor):
        self.factor = factor

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.factor * reward, *rest


def paying(factor):
    return functools.partial(Paying, factor)


def td3(width):
    return frl.agents.td3(Walk.observation_space, Walk.action_space, hidden=(width,))


def trained(tmp_path, *runs):
    """Folders a, b and so on, each with one seed of its own."""
    for seed, (name, options) in enumerate(zip("abcd", runs, strict=False)):
        train(tmp_path / name, steps=6, seeds=1, first_seed=seed, **options)
    return [tmp_path / name for name in "abcd"[: len(runs)]]


def counts(*folders, **named):
    result = frl.report(*folders, **{"names": ["x"] * len(folders), "quiet": True, **named})
    return {(task, label): x.runs for task, own in result.estimates.items() for label, x in own.items()}


def edited(run, **parts):
    described = json.loads((run / "run.json").read_text()) | parts
    (run / "run.json").write_text(json.dumps({n: x for n, x in described.items() if x or n != "behaviour"}))
    return run


def test_environments_that_pay_otherwise_are_other_tasks(tmp_path):
    a, b, c = trained(tmp_path, *({"env": paying(x)} for x in (1, 2, 1)))
    wanted = {("unnamed environment (as in a)", "x"): 2, ("unnamed environment (as in b)", "x"): 1}
    assert counts(a, b, c) == counts(c, b, a) == wanted
    assert counts(a, c) == {("unnamed environment", "x"): 2}
    assert counts(a, b, tasks=["one", "one"]) == {("one", "x"): 2}
    assert counts(a, edited(c, behaviour=None, format=2)) == {("unnamed environment", "x"): 2}
    assert counts(a, b, c)["unnamed environment", "x"] == 1, "it cannot be told which of the two c was"
    with pytest.raises(frl.InputError, match=r"behaviour in .* is damaged"):
        counts(a, edited(b, behaviour={"env": 3}))


def test_stacking_frames_makes_another_label_and_no_other_task(tmp_path):
    a, b, c = trained(tmp_path, {}, {"frame_stack": 2}, {"frame_stack": 3, "env": paying(2)})
    assert counts(a, b) == {(WALK, "frame_stack=1"): 1, (WALK, "frame_stack=2"): 1}
    assert (f"{WALK} (as in c)", "frame_stack=3") in counts(a, b, edited(c, env=WALK))


def test_what_scores_a_run_is_its_task_and_what_it_trained_in_is_its_label(tmp_path):
    pairs = (1, 1), (1, 1), (2, 1), (1, 2)
    a, b, c, d = trained(tmp_path, *({"env": paying(x), "eval_env": paying(y)} for x, y in pairs))
    task = "unnamed environment"
    assert counts(a, b, c) == {(task, "trained_as_in=a"): 2, (task, "trained_as_in=c"): 1}
    assert counts(a, b, d) == {(f"{task} (as in a)", "x"): 2, (f"{task} (as in d)", "x"): 1}


def test_changed_code_gets_another_label_without_being_imported(tmp_path):
    recipe = {"algorithm": "nowhere:make", "arguments": {}}
    runs = trained(tmp_path, *({"agent": td3(x), **TINY} for x in (2, 3, 2)))
    runs = [edited(run, recipe=recipe, env="nowhere:Walk-v0") for run in runs]
    found = counts(*runs, names=None)
    assert {label: n for (_, label), n in found.items()} == {"code_as_in=a": 2, "code_as_in=b": 1}
    assert counts(runs[0], runs[2], names=None) == {("nowhere:Walk-v0", "nowhere:make"): 2}
    assert "nowhere" not in sys.modules


def test_two_sweeps_keep_one_label_each_on_all_their_tasks(tmp_path):
    for run in trained(tmp_path, *({"agent": td3(x), **TINY} for x in (2, 3))):
        populations = [{"folder": env, "static": {}, "members": []} for env in "AB"]
        for env in "AB":
            edited(shutil.copytree(run, tmp_path / f"sweep-{run.name}" / env), env=env)
        content = {"format": 2, "populations": populations, "made": run.name}
        (tmp_path / f"sweep-{run.name}/sweep.json").write_text(json.dumps(content))
    scores = frl.report(*tmp_path.glob("sweep-*"), names=["x", "x"], quiet=True).scores
    assert {label: x.shape for label, x in scores.items()} == {f"code_as_in=sweep-{x}": (1, 2) for x in "ab"}


@pytest.mark.parametrize(
    "other",
    [
        {"eval_max_steps": 50},
        {"eval_env": "B"},
        {"eval_env": "A", "eval_env_kwargs": {"g": 1}},
        {"eval_env": "A", "eval_wrappers": ["TimeLimit", "max_episode_steps=5"]},
        {"described": {"dataset": "data.npz", "dataset_checksum": 2}},
    ],
)
def test_runs_that_were_scored_on_something_else_are_other_tasks(tmp_path, other):
    usual = {"described": {"dataset": "data.npz", "dataset_checksum": 1}}
    runs = write(tmp_path / "a", [1], **usual), write(tmp_path / "b", [2], seeds=[1], **usual | other)
    assert len(frl.report(*runs, quiet=True).tasks) == 2


def test_pure_environments_with_other_defaults_are_other_tasks(tmp_path):
    runs = [
        write(tmp_path / str(g), [1], env=None, settings={"g": g}, described={"env_settings": {"g": g}})
        for g in (1.0, 10.0)
    ]
    assert [task.split()[-1] for task in frl.report(*runs, quiet=True).tasks] == ["g=1", "g=10"]


def test_an_outline_of_format_2_pools_with_its_hash(tmp_path):
    outlines = "Env g=1", hashed("Env g=1"), "Env g=2"
    runs = [
        write(tmp_path / str(i), [1], seeds=[i], env=None, described={"env_outline": x})
        for i, x in enumerate(outlines)
    ]
    assert counts(*runs) == {("Env g=1", "x"): 2, ("Env g=2", "x"): 1}


def test_no_credential_of_an_old_folder_is_shown_or_splits_a_label(tmp_path, capsys):
    def old(name, seed, key):
        return [
            write(tmp_path / f"{name}-{i}", [1], seeds=[seed], **each)
            for i, each in enumerate(
                [
                    {"env_kwargs": {"api_key": key, "server": {"password": key}}},
                    {"wrappers": ["mine:remote", f"token={key}"]},
                    {"eval_env": "B", "eval_env_kwargs": {"secret": key}, "env_kwargs": {"secret": SECRET}},
                    {"env": None, "described": {"env_outline": f"Remote authorization=Bearer {key} g=1"}},
                    {"env": None, "described": {"env_outline": "Other"}},
                    {"recipe": ("mine:make", {"api_key": key})},
                ]
            )
        ]

    runs = *old("a", 0, SECRET), *old("b", 1, f"{SECRET}-2")
    result = frl.report(*runs, plot=tmp_path / "a.svg")
    assert {x.runs for own in result.estimates.values() for x in own.values()} == {2}
    assert SECRET not in capsys.readouterr().out + (tmp_path / "a.svg").read_text() + repr(result)


def test_a_sweeps_plan_shows_no_credential(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Remote-v0", gym.envs.registration.EnvSpec("Remote-v0", lambda **_: Walk())
    )
    monkeypatch.setenv("COLUMNS", "300")
    given = {"env_kwargs": {"api_key": SECRET}, "steps": 4, "warmup": 2, "dry_run": True}
    frl.sweep(frl.Recipe("td3", {"hidden": [2]}), "Remote-v0", out=tmp_path, **given)
    printed = capsys.readouterr().out
    assert "api_key" in printed and SECRET not in printed
