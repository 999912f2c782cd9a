"""An on-policy update sees the policy that acted, whatever layers it has."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import testing

SPACE, KEY = Box(0, 4, (3,)), frl.key(0)


def layers(outputs, *middle):
    return frl.from_module(
        lambda: nn.Sequential(*(make() for make in middle), nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))
    )


def batch_norm():
    return nn.BatchNorm1d(3)


def rollout_of(agent, state):
    # Each of its steps is acted from an empty memory, so with a memory there must be only one.
    return testing.sample_batch(
        agent, state, SPACE, frl.key(1), **{"steps": 1, "size": 32} if agent.init_memory else {}
    )


@frl.declare(metrics=["gap"])
def watched(log_prob, old_log_prob, advantage, state):
    return -advantage * log_prob, {"gap": (log_prob - old_log_prob).abs()}


@pytest.mark.parametrize("actions", [Discrete(2), Box(-1, 1, (2,))])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo", {"epochs": 2, "batch_size": 16}),
        ("a2c", {}),
        ("reinforce", {}),
        ("recurrent-ppo", {"epochs": 2, "batch_size": 16, "memory_size": 3}),
    ],
)
def test_the_ratio_is_one_in_every_minibatch_until_the_weights_move(name, options, actions):
    actor = layers(2, batch_norm, nn.Dropout)
    agent = frl.agents.RECIPES[name](SPACE, actions, actor=actor, actor_objective=watched, **options)
    state = agent.init(KEY, lr=0)
    for _ in range(2):
        state = agent.train_step(state, rollout_of(agent, state))
        assert state.metrics["gap"] < 1e-6


def test_statistics_move_once_after_the_updates_as_torchs_own_do():
    agent = frl.agents.ppo(SPACE, Discrete(2), actor=layers(2, batch_norm), epochs=3, batch_size=None)
    state, oracle = agent.init(KEY), batch_norm()
    rollout = rollout_of(agent, state)
    oracle(rollout.obs.flatten(0, 1))
    for step in (agent.train_step, frl.jit(agent.train_step)):
        buffers = step(state, rollout).variables["actor_critic"].buffers["actor"]
        assert_close({name[2:]: x for name, x in buffers.items()}, dict(oracle.named_buffers()))


def test_a_value_of_its_own_keeps_its_dropout():
    def value_loss(rate):
        agent = frl.agents.a2c(SPACE, Discrete(2), value=layers(1, lambda: nn.Dropout(rate)))
        state = agent.init(KEY)
        return agent.train_step(state, rollout_of(agent, state)).metrics["value_loss"]

    assert not torch.isclose(value_loss(0.0), value_loss(0.5))


def test_a_normalisation_without_stored_statistics_is_refused():
    actor = layers(2, lambda: nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.raises(frl.InputError, match="track_running_stats=True, or use LayerNorm"):
        frl.agents.ppo(SPACE, Discrete(2), actor=actor)
    frl.agents.ppo(SPACE, Discrete(2), actor=layers(2, lambda: nn.LayerNorm(3)))
