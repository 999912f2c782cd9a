"""A planner's record shows an edit, though rounding alone may lead its search to another plan."""

import contextlib
import functools
import types

import pytest
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl
from functional_rl.run import behaviour
from functional_rl.run.behaviour import agent as agents

SPACE = Box(-1, 1, (1,))
# With its usual 512 plans and 6 rounds, some plans are tied but for rounding.
td_mpc2 = functools.partial(
    frl.agents.td_mpc2, SPACE, SPACE, hidden=(8,), encoder_hidden=(8,), num_bins=11, num_critics=3
)


def pets(activation=nn.Tanh, **options):
    model = frl.from_module(lambda: nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 5)))
    return frl.agents.pets(SPACE, SPACE, model=model, rounds=3, horizon=4, particles=5, **options)


def shooting(choose=lambda scores: scores.max(-1).indices):
    def search(score, mean, key):
        plans = frl.random.uniform(key, (*mean.shape[:-2], 4000, *mean.shape[-2:]))
        best = choose(score(plans, key)).flatten()[0]
        return frl.planners.Search(plans[..., best, :, :], None, None, None)

    dynamics = frl.phases.Dynamics(SPACE, SPACE, hidden=(8,), size=1, elites=1)
    planner = frl.phases.model_planner(dynamics, search, horizon=1, particles=1)
    return frl.agents.sac(SPACE, SPACE, hidden=(8,), planner=planner, extra_learners=dynamics.learners)


def recorded(agent):
    record = agents.record(agent, SPACE, {}, learning=True)
    assert {"acts", "explores", "metrics", "learns"} <= record.keys()
    return record


def agrees_after_rounding(agent, monkeypatch):
    record, exact = recorded(agent), agents.numbers.fixed
    for shift in range(1, 6):
        monkeypatch.setattr(
            agents.numbers, "fixed", lambda n, s, k=shift: exact(n, s) * (1 + 1e-6 * exact(n, s + k))
        )
        if not behaviour.agree(record, {**recorded(agent), "platform": "another"}):
            return False
    return True


@pytest.mark.parametrize("make", [td_mpc2, pets, shooting], ids=["td-mpc2", "pets", "shooting"])
def test_rounding_does_not_tip_the_search(make, monkeypatch):
    assert agrees_after_rounding(make(), monkeypatch)


def test_it_would_with_the_true_rankings(monkeypatch):
    unchanged = contextlib.nullcontext(types.SimpleNamespace(scores=[]))
    monkeypatch.setattr(agents, "FixedRankings", lambda: unchanged)
    assert not agrees_after_rounding(td_mpc2(), monkeypatch)


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (td_mpc2, {"horizon": 2}),
        (td_mpc2, {"elites": 32}),
        (pets, {"activation": nn.ReLU}),
        (pets, {"elite_plans": 39}),
        (functools.partial(pets, reward=lambda o, a, n: n[:, 0]), {"reward": lambda o, a, n: n[:, 0] * 1.01}),
        (shooting, {"choose": lambda scores: scores.argmin(-1)}),
    ],
)
def test_an_edit_shows_in_how_it_acts(make, edit):
    assert agents.difference(recorded(make()), recorded(make(**edit)), learning=False) == "acts differently"


def test_another_way_to_the_same_ranking_changes_nothing():
    assert behaviour.agree(recorded(shooting()), recorded(shooting(lambda scores: scores.topk(1).indices)))
