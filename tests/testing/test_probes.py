import dataclasses
import re

import pytest
import torch
from gymnasium.utils.env_checker import check_env

import functional_rl as frl
from functional_rl import testing


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("name", testing.PROBES)
def test_probes_are_valid_environments(name, discrete):
    env = testing.ProbeEnv(name, discrete=discrete)
    for seed in range(4):
        assert env.reset(seed=seed)[0] in env.observations
        obs, *_ = env.step(1 if discrete else [2.0])
        assert obs in env.observation_space
    # Gymnasium's checker refuses an episode that is truncated at its first step.
    if name != "time_limit":
        check_env(env, skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("constant_reward", [1]),
        ("reward_by_observation", [-1, 1]),
        ("reward_by_action", [0.5]),
        ("delayed_reward", [0.9, 1]),
        ("time_limit", [-0.1, 1]),
    ],
)
def test_known_values(name, values):
    env = testing.ProbeEnv(name)
    assert [env.action_value(obs, [3.0], 0.9) for obs in env.observations] == pytest.approx(values)


def tabular(alter=lambda batch: batch, pick=torch.argmax):
    """Q-learning on a table of 2 observations by 3 actions. `alter` plants a fault in its data."""

    def rows(obs):
        return (obs[:, 0] > 0).long()

    def train_step(table, batch):
        batch = alter(frl.tree.take(batch, 0))
        wanted = batch.reward + 0.5 * ~batch.terminated * table[rows(batch.next_obs)].amax(1)
        at = rows(batch.obs), batch.action
        return table.index_put(at, (wanted - table[at]) / len(wanted), accumulate=True)

    def act(table, obs, key=None):
        return pick(table[rows(obs)], 1)

    return frl.Agent(
        lambda key, gamma: frl.random.normal(key, (2, 3)),
        train_step,
        act,
        lambda table, carry, obs, key: (act(table, obs), (), carry),
        updates_per_call=1,
        settings={"gamma": frl.Setting(0.5)},
        value=lambda table, obs, action: table[rows(obs), action],
    )


@pytest.mark.parametrize("name", testing.PROBES)
def test_a_right_agent_solves_each_probe(name):
    testing.assert_solves_probe(tabular(), testing.ProbeEnv(name, discrete=True), max_calls=100)


@pytest.mark.parametrize(
    ("name", "agent", "words"),
    [
        (
            "constant_reward",
            tabular(lambda b: b._replace(terminated=b.truncated)),
            "is 2.000, expected 1.000",
        ),
        ("reward_by_observation", tabular(lambda b: b._replace(reward=b.reward.flip(0))), "its own target"),
        ("reward_by_action", tabular(pick=torch.argmin), "the greedy action 0 earns -1.000"),
        ("delayed_reward", tabular(lambda b: b._replace(next_obs=b.obs)), "expected 0.500"),
        (
            "time_limit",
            tabular(lambda b: b._replace(terminated=b.terminated | b.truncated)),
            "at observation -1 is -1.000, expected -0.500",
        ),
    ],
    ids=testing.PROBES,
)
def test_each_probe_catches_its_fault(name, agent, words):
    with pytest.raises(AssertionError, match=re.escape(words)):
        testing.assert_solves_probe(agent, testing.ProbeEnv(name, discrete=True), max_calls=100)


def test_an_agent_without_values_is_refused():
    with pytest.raises(frl.InputError, match="`value` function"):
        testing.assert_solves_probe(
            dataclasses.replace(tabular(), value=None), testing.ProbeEnv("time_limit")
        )
