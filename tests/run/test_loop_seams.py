"""What the loop hands to an agent's signals and periodic stages, and logs, against counts on paper."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import cli
from functional_rl.core.pure_replay import Periodic
from tests.run.rooms import Latest, Rooms, pure_rooms, recorded, walker
from tests.run.toys import WALK, Crash, columns, contents, results, rows, stopped, toy, train


def counting(learns_from, period, seen):
    """Its metric is the number of calls so far. `extras` keep what its periodic stage has `seen`."""
    agent = walker(learns_from)

    def init(key, **settings):
        return agent.init(key, **settings)._replace(extras={"runs": torch.tensor(0), "seen": torch.zeros(3)})

    def train_step(state, batch):
        return state._replace(step=state.step + 1, metrics={"signal": (state.step + 1).float()})

    def stage(state, replay, key):
        found = torch.stack([replay.size.float(), state.step.float(), seen(replay).float()])
        return state._replace(extras={"runs": state.extras["runs"] + 1, "seen": found})

    return dataclasses.replace(agent, init=init, train_step=train_step, periodic=(Periodic(period, stage),))


def first_costs(replay):
    return replay.read(torch.arange(4)).signals["cost"].sum()


# The stage last runs at step 21, before that step's update.
@pytest.mark.parametrize(
    ("learns_from", "env", "options", "rows_and_calls"),
    [
        ("replay", Rooms, {}, [21, 16]),
        ("replay", pure_rooms(), {}, [21, 16]),
        ("replay", Rooms, {"her": True}, [21, 16]),
        # It runs before learning from the block that ends at step 22.
        ("replay", Rooms, {"overlap": 2}, [22, 16]),
        ("rollouts", Rooms, {"rollout_steps": 5}, [5, 4]),
        ("dataset", None, {"dataset": recorded()}, [30, 20]),
    ],
)
def test_a_periodic_stage_sees_the_whole_replay(tmp_path, learns_from, env, options, rows_and_calls):
    agent = counting(learns_from, 7, first_costs)
    state = train(tmp_path / "whole", agent, env, jit=True, **options).state
    assert state.extras["runs"].tolist() == [3, 3]
    assert state.extras["seen"].tolist() == [[*rows_and_calls, 1 + 2 + 3 + 4]] * 2
    with stopped(16, Crash):
        train(tmp_path / "cut", agent, env, jit=True, **options)
    frl.resume(tmp_path / "cut", agent, env, dataset=options.get("dataset"), quiet=True)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_a_pure_loop_runs_the_same_periodic_stage():
    loop = frl.pure.Loop(counting("replay", 7, first_costs), pure_rooms(), replay_size=50)
    carry = loop.warm_up(loop.init(frl.split(frl.key(0), 2)))
    state = frl.jit(lambda carry: loop.train(carry, 14))(carry).state
    assert state.extras["runs"].tolist() == [3, 3]
    assert state.extras["seen"].tolist() == [[21, 13, 10]] * 2
    with pytest.raises(frl.InputError, match="multiple of 7"):
        loop.train(carry, 8)


def test_each_run_of_a_periodic_stage_has_its_own_key(tmp_path):
    keys = []

    def stage(state, replay, key):
        keys.append(tuple(key.tolist()))
        return state

    train(tmp_path, walker(periodic=(Periodic(6, stage),) * 2), Rooms, seeds=1)
    assert len(set(keys)) == len(keys) == 8


def test_a_periodic_stage_refuses_a_replay_that_it_cannot_read(tmp_path):
    with pytest.raises(frl.InputError, match="reads the whole replay"):
        train(tmp_path, counting("replay", 7, first_costs), Rooms, replay=Latest)


def test_metrics_are_means_over_the_interval(tmp_path):
    train(tmp_path / "replay", counting("replay", 99, first_costs), Rooms, seeds=1)
    # The calls 1 and 2, then 3 to 8, 9 to 14 and 15 to 20.
    assert [row["signal"] for row in rows(tmp_path / "replay" / "metrics.csv")] == [
        "1.5",
        "5.5",
        "11.5",
        "17.5",
    ]
    train(tmp_path / "rollouts", counting("rollouts", 99, first_costs), Rooms, seeds=1, rollout_steps=12)
    assert [row["signal"] for row in rows(tmp_path / "rollouts" / "metrics.csv")] == ["", "1", "1", "2"]


def batches_of(out, agent, env, **options):
    seen = []

    def train_step(state, batch):
        seen.append(frl.tree.map(torch.clone, batch))
        return state

    train(out, dataclasses.replace(agent, train_step=train_step), env, seeds=1, **options)
    return frl.tree.map(lambda *each: torch.cat([x.flatten(0, 1) for x in each]), *seen[-12:])


@pytest.mark.parametrize(
    "source", [{"env": Rooms}, {"env": pure_rooms()}, {"env": None, "dataset": recorded()}]
)
def test_n_step_rows_keep_their_signals(tmp_path, monkeypatch, source):
    monkeypatch.setattr("functional_rl.run.dry_run.check_fields_are_used", lambda *_: None)
    batch = batches_of(tmp_path, walker("replay" if source["env"] else "dataset"), **source, n_step=2)
    cost, later = batch.signals["cost"], batch.later_signals["cost"][:, 0]
    assert batch.signals.keys() == {"cost"} and len(cost.unique()) == 5
    assert torch.equal((cost.long() - 1) % 3, batch.obs["room"])
    assert torch.equal(later, torch.where(batch.steps == 2, cost + 1, 0.0))


def test_a_signal_may_not_take_the_name_of_a_column(tmp_path):
    with pytest.raises(frl.InputError, match="the signal 'signal' cannot be a column"):
        train(tmp_path, walker(signals=("signal",)), Rooms)


def test_a_data_set_gives_no_priorities_to_the_rows_that_it_replaces(tmp_path):
    told = []

    class Told(frl.data.Replay):
        def update_priorities(self, rows, errors):
            told.append(torch.equal(errors, self.gather(rows).reward))

    agent = walker(td_error=lambda state, batch: batch.reward)
    train(tmp_path, agent, Rooms, dataset=recorded("reward"), dataset_share=0.5, batch_size=8, replay=Told)
    assert told == [True] * 20


def test_an_offline_agent_goes_on_online_with_its_weights_and_reward_scale(tmp_path):
    data = frl.data.load_dataset(columns())
    scale = 1000 / (data.episode_returns.max() - data.episode_returns.min())
    shared = {"dataset": columns(), "normalize_rewards": True, "batch_size": 4}
    offline = train(tmp_path / "offline", toy("dataset"), **shared, seeds=1)
    agent = dataclasses.replace(
        toy("dataset"), explore=lambda state, carry, obs, key: (obs[:, :1] * 0, (), carry)
    )
    online = {"online": True, "init_from": tmp_path / "offline", "warmup": 4}
    batch = batches_of(tmp_path / "online", agent, WALK, **shared, **online)
    assert torch.equal(
        *(
            frl.tree.leaves(x.variables)[0]
            for x in (offline.state, frl.load_run(tmp_path / "online", agent, dataset=columns()).state)
        )
    )
    is_old = torch.isin(batch.obs[:, 0], data.transitions.obs[:, 0])
    assert is_old.tolist() == [True, True, False, False] * 12
    torch.testing.assert_close(batch.reward[~is_old], -batch.next_obs[~is_old, 0].abs() * scale)
    assert torch.isclose(batch.reward[is_old, None], data.transitions.reward * scale).any(1).all()
    with pytest.raises(frl.InputError, match="another scale"):
        train(tmp_path / "other", agent, **shared | {"normalize_rewards": False}, **online, seeds=1)
    with pytest.raises(frl.InputError, match="online is for an agent that learns from a data set"):
        train(tmp_path / "other", online=True)


def test_a_built_in_offline_agent_goes_online_from_the_command_line(tmp_path):
    frl.data.load_dataset(columns()).save(tmp_path / "data.npz")
    shared = f"train iql --env {WALK} --dataset {tmp_path}/data.npz --hidden 4 --batch-size 4 --steps 8"
    shared += " --no-jit --eval-episodes 1"
    assert cli.main(f"{shared} --out {tmp_path}/a".split()) == 0
    assert cli.main(f"{shared} --online --warmup 4 --init-from {tmp_path}/a --out {tmp_path}/b".split()) == 0
    assert cli.main(f"resume {tmp_path}/b --steps 12".split()) == 0
    assert frl.load_run(tmp_path / "b").state.step.tolist() == [8]
    assert json.loads((tmp_path / "b" / "run.json").read_text())["options"]["dataset_share"] == 0.5


def test_overwrite_replaces_a_run_and_keeps_other_files(tmp_path):
    train(tmp_path / "fresh", steps=12)
    train(out := tmp_path / "used", keep_best=True, save_replay=True)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(frl.InputError, match="batch_size"):
        train(out, overwrite=True, batch_size=0)
    with pytest.raises(frl.InputError, match="would remove the data set"):
        train(out, toy("dataset"), overwrite=True, dataset=next(out.glob("replay-0-*")))
    with pytest.raises(frl.InputError, match="that init_from names"):
        train(out, overwrite=True, init_from=out)
    assert contents(out) == before
    train(out, steps=12, overwrite=True)
    assert results(out) == results(tmp_path / "fresh")
    assert {x.name for x in out.iterdir()} == {"notes.txt", *(x.name for x in (tmp_path / "fresh").iterdir())}


@pytest.mark.parametrize("files", [["metrics.csv"], ["run.json"], ["checkpoint/weights"], ["sweep.json"]])
def test_overwrite_leaves_alone_what_is_no_run(tmp_path, capsys, files):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"format": 2}')
    before = contents(tmp_path)
    assert cli.main(f"train td3 --env {WALK} --steps 2000 --out {tmp_path} --overwrite".split()) == 2
    assert "overwrite" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize("options", [{"num_envs": 3}, {"overlap": 3}])
def test_a_periodic_stage_that_would_run_less_often_than_it_asks_is_refused(tmp_path, options):
    with pytest.raises(frl.InputError, match="every 2 steps, but this run takes 3 at a time"):
        train(tmp_path, counting("replay", 2, first_costs), Rooms, **options)


def test_a_periodic_stages_metric_is_the_mean_over_its_own_runs(tmp_path):
    @frl.declare(metrics=["signal"])
    def stage(state, replay, key):
        return state._replace(metrics={"signal": replay.size.float()})

    agent = walker(train_step=lambda state, batch: state, periodic=(frl.phases.every(7, stage),))
    train(tmp_path, agent, Rooms, seeds=1, steps=42, log_every=21)
    # It sees 7, 14 and 21 rows, and then 28, 35 and 42.
    assert [row["signal"] for row in rows(tmp_path / "metrics.csv")] == ["14", "35"]


def test_a_periodic_stage_sees_no_filler_rows_of_a_rollout(tmp_path):
    def vector():
        return gym.vector.SyncVectorEnv([Rooms])

    agent = counting("rollouts", 12, lambda replay: replay.read(torch.arange(10)).signals["cost"].sum())
    state = train(tmp_path, agent, vector, rollout_steps=12, steps=12, seeds=1).state
    assert state.extras["seen"].tolist() == [[10, 0, 30]]


def test_an_online_run_without_a_warm_start_standardises_by_its_data_set_too(tmp_path):
    far = {name: x + 200 if "observations" in name else x for name, x in columns(400).items()}
    options = {"dataset": far, "online": True, "steps": 4, "warmup": 3, "batch_size": 4, "seeds": 1}
    state = train(tmp_path, frl.Recipe("iql", {"hidden": [2]}), **options).state
    assert (state.extras["observation_moments"].mean > 195).all()


def test_an_agent_with_memory_learns_from_a_data_sets_sequences(tmp_path):
    data = frl.data.load_dataset(columns() | {"actions": np.arange(40) % 2})
    small = {"hidden": (2,), "memory_size": 2, "burn_in": 1, "sequence_length": 2}
    agent = frl.agents.recurrent_dqn(data.observation_space, data.action_space, **small)
    agent = dataclasses.replace(agent, learns_from="dataset", run_defaults={})
    assert train(tmp_path, agent, None, dataset=data, steps=2, batch_size=2, seeds=1).state.step.tolist() == [
        2
    ]


def test_a_collector_gives_the_signals_of_its_environments():
    many, keys = frl.population(walker()), frl.split(frl.key(0), 1)
    with frl.envs.Environments(Rooms, [0], signals=("cost",)) as envs, frl.disable_jit():
        collector, state = frl.envs.Collector(many, envs, keys), many.init(keys)
        assert [collector.step(state)[0].signals["cost"].item() for _ in range(6)] == [1, 2, 3, 4, 5, 1]
