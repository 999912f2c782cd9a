"""A member that turns NaN keeps its last finite state, and a run without a sound member stops."""

import dataclasses

import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import cli
from tests.run.toys import Crash, Walk, columns, results, rows, stopped, toy, train


def failing(after, kind="replay"):
    """A member whose gamma is 0.5 turns NaN in this update."""
    agent = toy(kind)

    def train_step(state, batch):
        state = agent.train_step(state, batch)
        is_lost = (state.step >= after) & (state.settings["gamma"] == 0.5)
        return state._replace(
            variables=frl.tree.map(lambda x: torch.where(is_lost, torch.nan, x), state.variables)
        )

    return dataclasses.replace(agent, train_step=train_step)


def weights(state):
    return state.variables["toy"].params["weight"].tolist()


BOTH = {"settings": {"gamma": [0.5, 0.9]}, "seeds": 1}


@pytest.mark.parametrize(
    ("periods", "last_saved"),
    [
        ({"checkpoint_every": 0}, 12),
        ({"checkpoint_every": 5}, 15),
        ({"eval_every": 99, "checkpoint_every": 7}, 14),
    ],
)
def test_a_member_keeps_its_last_finite_saved_state(tmp_path, periods, last_saved):
    result = train(tmp_path / "run", failing(13), steps=36, **BOTH, **periods)
    earlier = train(tmp_path / "earlier", failing(13), steps=last_saved, **BOTH).state
    assert list(result.diverged) == [0] and np.isnan(result.returns[0])
    kept = frl.load_run(tmp_path / "run", failing(13)).state
    assert weights(kept) == [weights(earlier)[0], weights(result.state)[1]]
    assert kept.step.tolist() == [last_saved - 4, 32]


def test_such_a_member_is_scored_only_when_it_is_asked_for(tmp_path):
    train(tmp_path, agent := failing(13), **BOTH)
    assert [np.isnan(x).all() for x in frl.evaluate(tmp_path, agent, episodes=2).values()] == [True, False]
    assert np.isfinite(frl.evaluate(tmp_path, agent, episodes=2, member=0)[0]).all()


@pytest.mark.parametrize("crash", [14, 19, 26])
def test_a_crash_around_the_divergence_changes_nothing(tmp_path, crash):
    train(tmp_path / "whole", failing(13), steps=36, **BOTH)
    with stopped(crash, Crash):
        train(tmp_path / "pieces", failing(13), steps=36, **BOTH)
    frl.resume(tmp_path / "pieces", failing(13), quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["replay", "rollouts", "dataset"])
def test_a_run_stops_when_no_member_is_sound(tmp_path, kind):
    data = {"dataset": columns()} if kind == "dataset" else {}
    after = {"replay": 13, "rollouts": 4, "dataset": 17}[kind]
    result = train(tmp_path, failing(after, kind), steps=10**6, settings={"gamma": 0.5}, **data)
    assert result.diverged == {0: 18, 1: 18}
    assert [(x["step"], x["return"]) for x in rows(tmp_path / "eval.csv")][2:] == [("18", "nan")] * 2
    assert np.isfinite(weights(frl.load_run(tmp_path, failing(after, kind), **data).state)).all()


class Glitch(Walk):
    is_broken, steps = False, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        return obs, np.nan if self.is_broken and self.steps == 17 else reward, *rest


@pytest.mark.filterwarnings("ignore:the environment of member")
def test_it_goes_on_from_its_last_sound_checkpoint_once_the_cause_is_gone(tmp_path, monkeypatch):
    flags = f"train ddpg --env {__name__}:Glitch --hidden 2 --steps 24 --warmup 4 --batch-size 99 --no-jit"
    flags += " --eval-episodes 1 --log-every 2 --checkpoint-every 4 --out"
    assert cli.main([*flags.split(), str(tmp_path / "whole")]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Glitch, "is_broken", True)
        assert cli.main([*flags.split(), str(tmp_path / "pieces")]) == 1
    assert cli.main(["resume", str(tmp_path / "pieces"), "--allow-changes"]) == 0
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")
    assert not (tmp_path / "pieces" / "diverged.json").exists()


def test_no_run_starts_from_weights_that_are_not_finite(tmp_path):
    train(tmp_path / "first", failing(1), **BOTH, checkpoint_every=0)
    with pytest.raises(frl.InputError, match="diverged before it was ever saved"):
        train(tmp_path / "second", init_from=tmp_path / "first", **BOTH)
