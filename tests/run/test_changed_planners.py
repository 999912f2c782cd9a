"""A planner's record shows an edit, though rounding alone may lead its search to another plan."""

import contextlib
import functools
import types

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl
from functional_rl.run import behaviour
from functional_rl.run.behaviour import agent as agents
from functional_rl.run.behaviour.rankings import FixedRankings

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


def test_a_ranking_whose_places_are_not_read_is_no_choice():
    by_min = shooting(lambda scores: torch.stack([scores, 2 * scores]).min(0).values.argmax(-1))
    by_amin = shooting(lambda scores: torch.stack([scores, 2 * scores]).amin(0).argmax(-1))
    assert behaviour.agree(recorded(by_min), recorded(by_amin))


def test_plans_that_are_ruled_out_do_not_hide_an_edit():
    def choosing(factor):
        return shooting(lambda x: torch.where(torch.arange(4000) % 2 == 0, -1e30, x * factor).argmax(-1))

    assert not behaviour.agree(recorded(choosing(1.0)), {**recorded(choosing(1.05)), "platform": "another"})


def test_a_search_that_climbs_until_it_stays_ends():
    def plan(state, memory, obs, key, explore):
        def climb(carry):
            tries = carry[0] + torch.tensor([0.0, -0.1, 0.1]).view(3, 1, 1)
            best = (tries - obs).square().argmin(0, keepdim=True)
            return tries.gather(0, best)[0], (best != 0).any()

        return frl.while_loop(lambda x: x[1], climb, (torch.zeros_like(obs), torch.tensor(True)))[0], memory

    planner = frl.phases.Planner(lambda state, obs, key: (), plan)
    with FixedRankings():
        assert torch.arange(3.0).view(3, 1, 1).argmin(0).item() != 0
    assert recorded(frl.agents.sac(SPACE, SPACE, hidden=(8,), planner=planner))["acts"]
