import dataclasses
import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl.agents import a2c, normalize_rewards
from functional_rl.samples import sample_batch

KEY = frl.key(0)
SPACES = Box(-np.inf, np.inf, (3,)), Discrete(2)
PLAIN = a2c(*SPACES, hidden=(4,))
# Its train_step shows the rewards that it was given.
SHOWING = dataclasses.replace(PLAIN, train_step=lambda state, rollout: (state, rollout.reward))


def rollouts(lengths=(5, 1, 7, 5)):
    made = []
    for key, steps in zip(random.split(KEY, len(lengths)), lengths, strict=True):
        rollout = sample_batch(PLAIN, PLAIN.init(KEY), SPACES[0], key, steps=steps, size=3)
        made.append(rollout._replace(reward=30 * rollout.reward + 10))
    return made


def with_next_step_resets(given):
    ended = torch.zeros(3, dtype=torch.bool)
    for rollout in given:
        valid = torch.ones_like(rollout.truncated)
        for t in range(len(valid)):
            valid[t] = ~ended
            ended = valid[t] & (rollout.terminated[t] | rollout.truncated[t])
        flags = {"terminated": rollout.terminated & valid, "truncated": rollout.truncated & valid}
        yield rollout._replace(reward=rollout.reward.where(valid, torch.nan), valid=valid, **flags)


def by_loop(given, gamma, clip):
    running, seen = [0.0] * 3, []
    for rollout in given:
        for at in itertools.product(*map(range, rollout.reward.shape)):
            if isinstance(rollout.valid, tuple) or rollout.valid[at]:
                running[at[1]] = gamma * running[at[1]] + float(rollout.reward[at])
                seen.append(running[at[1]])
            if rollout.terminated[at] or rollout.truncated[at]:
                running[at[1]] = 0.0
        yield (rollout.reward.nan_to_num() / np.sqrt(np.var(seen) + 1e-8)).clamp(-clip, clip)


@pytest.mark.parametrize("resets", [list, with_next_step_resets])
@pytest.mark.parametrize("clip", [10.0, 0.5])
def test_rewards_equal_a_step_by_step_loop_over_several_rollouts(record_property, resets, clip):
    agent, given = normalize_rewards(SHOWING, 3, clip=clip), list(resets(rollouts()))
    state = agent.init(KEY, gamma=0.9)
    for rollout, wanted in zip(given, by_loop(given, 0.9, clip), strict=True):
        state, got = agent.train_step(state, rollout)
        record_property("error", float((got - wanted).abs().max()))
        assert_close(got, wanted)


def test_each_member_uses_its_own_discount_under_jit():
    agent, given, gammas = normalize_rewards(SHOWING, 3), rollouts((3, 3)), (0.0, 0.9, 1.0)
    states = tree.stack([agent.init(KEY, gamma=gamma) for gamma in gammas])
    step = frl.jit(tree.vmap(agent.train_step, (0, None)))
    for rollout, *wanted in zip(given, *(by_loop(given, gamma, 10) for gamma in gammas), strict=True):
        states, got = step(states, rollout)
        assert_close(got, torch.stack(wanted))


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["tensors", "arrays"])
def test_the_agent_learns_from_the_scaled_rewards(convert):
    agent, (rollout,) = normalize_rewards(PLAIN, 3), rollouts((5,))
    scaled = rollout._replace(reward=next(by_loop([rollout], 0.99, 10)))
    got = agent.train_step(agent.init(KEY), tree.map(convert, rollout))
    assert_close(got.metrics, PLAIN.train_step(PLAIN.init(KEY), scaled).metrics)


def test_misuse_is_refused():
    agent, (rollout,) = normalize_rewards(PLAIN, 2), rollouts((5,))
    with pytest.raises(frl.InputError, match=r"reward must have shape \[5, 2\]"):
        agent.train_step(agent.init(KEY), rollout)
    with pytest.raises(frl.InputError, match="Rollout"):
        agent.train_step(agent.init(KEY), frl.Transition(*tree.map(lambda x: x[:, :2], rollout[:5])))
    with pytest.raises(frl.InputError, match="only once"):
        normalize_rewards(agent, 2).init(KEY)
    with pytest.raises(frl.InputError, match="learn online"):
        normalize_rewards(frl.agents.iql(SPACES[0], Box(-1, 1, (1,))), 2)
    with pytest.raises(frl.InputError, match="clip"):
        normalize_rewards(PLAIN, 2, clip=-1.0)
