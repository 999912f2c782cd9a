import csv
import dataclasses
import json
import shutil

import gymnasium as gym
import pytest

import functional_rl as frl
from functional_rl.experiments.sweeps import jobs, sweeping

ENV = "Pendulum-v1"
TD3 = frl.Recipe("td3", {"hidden": [4]})
TINY = {"steps": 8, "warmup": 6, "batch_size": 4, "eval_episodes": 1, "jit": False, "quiet": True}
GRID = {"settings": {"lr": [1e-3, 2e-3]}, "static": {"hidden": [[4], [6]]}}


def short_env():
    return gym.make(ENV, max_episode_steps=3)


def sweep(out, agent=TD3, env=short_env, **more):
    return frl.sweep(agent, env, out=out, **TINY | more)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def results(out):
    paths = (path for name in ("*.csv", "state.safetensors", "sweep.json") for path in out.rglob(name))
    return {str(path.relative_to(out)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return out, sweep(out, **GRID)


def test_layout_and_merged_evaluations(whole):
    out, result = whole
    stored = json.loads((out / "sweep.json").read_text())
    assert stored["format"] == 3
    listed = {p["folder"]: [m["number"] for m in p["members"]] for p in stored["populations"]}
    assert listed == {"population-0": [0, 1], "population-1": [2, 3]}
    merged = rows(out / "eval.csv")
    assert [(row["member"], row["lr"], row["hidden"]) for row in merged] == [
        ("0", "0.001", "4"),
        ("1", "0.002", "4"),
        ("2", "0.001", "6"),
        ("3", "0.002", "6"),
    ]
    assert result.returns == {int(row["member"]): float(row["return"]) for row in merged}


def test_a_population_is_the_run_that_train_makes(whole, tmp_path):
    frl.train(TD3, short_env, out=tmp_path, settings=GRID["settings"], **TINY)
    assert results(tmp_path) == results(whole[0] / "population-0")


def test_shards_in_separate_folders_merge_into_the_whole(whole, tmp_path):
    for number in (1, 2):
        sweep(tmp_path / str(number), shard=f"{number}/2", **GRID)
        assert [p.name for p in (tmp_path / str(number)).glob("pop*")] == [f"population-{number - 1}"]
        assert not (tmp_path / str(number) / "eval.csv").exists()
        shutil.copytree(tmp_path / str(number), tmp_path / "merged", dirs_exist_ok=True)
    sweep(tmp_path / "merged", **GRID)
    assert results(tmp_path / "merged") == results(whole[0])


def test_a_shard_runs_while_another_is_in_the_same_folder(whole, tmp_path):
    others = ["2/2"]

    def meanwhile():
        if (tmp_path / "sweep.json").exists() and others:
            sweep(tmp_path, shard=others.pop(), **GRID)
        return short_env()

    sweep(tmp_path, env=meanwhile, shard="1/2", **GRID)
    assert results(tmp_path) == results(whole[0])


@pytest.mark.parametrize("checkpoint_every", [0, 4])
def test_a_stopped_sweep_goes_on(whole, tmp_path, checkpoint_every):
    class Stopping(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 7 and (tmp_path / "population-1" / "run.json").exists():
                raise KeyboardInterrupt
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, env=lambda: Stopping(short_env()), checkpoint_every=checkpoint_every, **GRID)
    assert not (tmp_path / "eval.csv").exists()
    sweep(tmp_path, checkpoint_every=checkpoint_every, **GRID)
    assert (tmp_path / "eval.csv").read_bytes() == (whole[0] / "eval.csv").read_bytes()


def test_extending_does_not_depend_on_when_a_population_started(whole, tmp_path):
    early, late = shutil.copytree(whole[0], tmp_path / "early"), shutil.copytree(whole[0], tmp_path / "late")
    shutil.rmtree(late / "population-1")
    sweep(early, steps=10, **GRID)
    sweep(late, steps=10, shard="1/2", **GRID)
    assert not (late / "eval.csv").exists()
    sweep(late, steps=10, shard="2/2", **GRID)
    assert results(early) == results(late)
    assert [row["step"] for row in rows(late / "eval.csv")] == ["8"] * 4 + ["10"] * 4


def test_a_finished_sweep_trains_nothing_in_any_order_of_arguments(whole, monkeypatch):
    monkeypatch.setattr(jobs.Job, "run", None)
    assert sweep(whole[0], **GRID | {"settings": {"tau": 0.005, "lr": (1e-3, 2e-3)}}) == whole[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"lr": [1e-3, 3e-3]}}, "different sweep: its lr is"),
        ({"static": {"hidden": [[4]]}}, "different sweep: its static settings make 2"),
        ({"warmup": 5}, "different sweep: its warmup is 6, not 5"),
        ({"steps": 7}, "raised, not lowered"),
    ],
)
def test_another_sweep_is_refused_and_nothing_is_lost(whole, change, message):
    before = results(whole[0])
    with pytest.raises(frl.InputError, match=message):
        sweep(whole[0], **GRID | change)
    assert results(whole[0]) == before


def test_foreign_and_edited_folders_are_refused(whole, tmp_path):
    out = shutil.copytree(whole[0], tmp_path / "copy")
    with pytest.raises(frl.InputError, match="already holds a run"):
        sweep(out / "population-0")
    shutil.copy(out / "population-0" / "run.json", out / "population-1")
    with pytest.raises(frl.InputError, match="population-1 holds a run of another sweep"):
        sweep(out, **GRID)
    (out / "sweep.json").write_text((out / "sweep.json").read_text().replace("0.002", "0.004"))
    with pytest.raises(frl.InputError, match="damaged or was edited"):
        sweep(out, **GRID)


def test_a_split_keeps_its_members_and_outlives_the_memory_that_caused_it(tmp_path, monkeypatch):
    grid = {"settings": {"lr": [1e-3, 2e-3, 3e-3]}}
    (unsplit,) = sweep(tmp_path, dry_run=True, **grid).populations
    monkeypatch.setattr(sweeping, "free_bytes", lambda device: unsplit.memory)
    with pytest.raises(frl.InputError, match="give every shard the same --memory"):
        sweep(tmp_path, shard="1/2", **grid)
    assert not list(tmp_path.iterdir())
    first, second = sweep(tmp_path, **grid).populations
    assert first.members + second.members == unsplit.members
    assert [row["lr"] for row in rows(tmp_path / "eval.csv")] == ["0.001", "0.002", "0.003"]
    monkeypatch.undo()
    assert sweep(tmp_path, dry_run=True, **grid).populations == [first, second]
    with pytest.raises(frl.InputError, match="splits it differently"):
        sweep(tmp_path, memory="1GB", **grid)


def test_population_based_training_is_never_split(tmp_path):
    pbt = {"seeds": 4, "pbt_every": 4, "dry_run": True}
    (only,) = sweep(tmp_path, **pbt).populations
    with pytest.raises(frl.InputError, match="cannot be split"):
        sweep(tmp_path, memory=only.memory - 1, **pbt)


def test_a_function_makes_any_agent_from_static_settings(tmp_path):
    def make(width):
        env = short_env()
        agent = frl.agents.td3(env.observation_space, env.action_space, hidden=(width,))
        return dataclasses.replace(agent, train_step=lambda state, batch: agent.train_step(state, batch))

    sweep(tmp_path, make, static={"width": [2, 3]})
    assert [row["width"] for row in rows(tmp_path / "eval.csv")] == ["2", "3"]
    with pytest.raises(frl.InputError, match="same call to frl"):
        sweeping.resume_sweep(tmp_path)
    with pytest.raises(frl.InputError, match=r"missing a required argument: 'width'"):
        sweep(tmp_path / "other", make)


def test_an_option_may_depend_on_a_swept_switch(tmp_path):
    plan = sweep(tmp_path, static={"prioritized": [False, True]}, priority_alpha=0.5, dry_run=True)
    assert plan.populations[0].memory < plan.populations[1].memory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"static": {"hiden": [[4]]}}, "Did you mean 'hidden'"),
        ({"settings": {"n_steps": 3}}, "Did you mean 'n_step'"),
        ({"settings": {"n_step": [1, 3]}}, "n_step is a static setting"),
        ({"static": {"n_step": []}}, "one or more values"),
        ({"static": {"n_step": [1, 1]}}, "distinct"),
        ({"static": {"n_step": [1, 0]}}, r"\(with n_step 0\)"),
        ({"static": {"optimizer": [frl.optim.adam]}}, "stored as JSON"),
        ({"static": {"warmup": [1, 2]}}, "given twice"),
        ({"static": {"device": ["cpu"]}}, "one value for the whole sweep"),
        ({"static": {"n_step": range(1, 1002)}}, "1,001 populations; the limit is 1,000"),
        ({"static": {"n_step": range(1, 102)}, "seeds": 1000}, "101,000 members; the limit"),
        ({"shard": "0/2"}, "K from 1 to N"),
        ({"memory": "lots"}, "memory must be a size"),
        ({"memory": 100}, "one member needs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(frl.InputError, match=message):
        sweep(tmp_path / "out", **change)
    assert not (tmp_path / "out").exists()


def test_a_report_tells_apart_the_agents_that_a_function_made(tmp_path):
    def make(width):
        return frl.agents.td3(short_env().observation_space, short_env().action_space, hidden=(width,))

    sweep(tmp_path, make, static={"width": [4, 6]})
    labels = sorted(frl.report(tmp_path, quiet=True).scores)
    assert [label.split()[-1] for label in labels] == ["width=4", "width=6"]


def test_an_extension_without_checkpoints_is_refused_and_changes_nothing(tmp_path):
    sweep(tmp_path)
    shutil.rmtree(tmp_path / "population-0" / "checkpoint")
    before = results(tmp_path)
    with pytest.raises(frl.InputError, match="has no checkpoint"):
        sweep(tmp_path, steps=10)
    assert results(tmp_path) == before


def test_bad_pbt_options_are_refused_before_the_folder_is_claimed(tmp_path):
    with pytest.raises(frl.InputError, match="a fraction in"):
        sweep(tmp_path / "out", seeds=2, pbt_every=2, pbt_fraction=0.9)
    assert not (tmp_path / "out").exists()


def test_a_report_tells_an_extended_prioritized_run_from_a_straight_one(tmp_path):
    sweep(tmp_path / "extended", prioritized=True)
    for name, seed in {"extended": 0, "straight": 1}.items():
        sweep(tmp_path / name, prioritized=True, steps=10, first_seed=seed)
    assert len(frl.report(tmp_path / "extended", tmp_path / "straight", quiet=True).scores) == 2
