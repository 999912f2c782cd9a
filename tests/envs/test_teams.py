"""Several players in one PettingZoo environment."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test

import functional_rl as frl
from functional_rl import cli, testing, tree
from functional_rl.run.description import Description
from functional_rl.run.plan_building import make_plan
from tests.run.toys import Crash, results, stopped, train

NAME, KEY = "tests.envs.test_teams:Relay", frl.key(0)
SMALL = {"hidden": [4], "epochs": 1}


class Relay(ParallelEnv):
    """Player i sees i, the step and noise, and earns i + 1 a step.

    `first` falls at step 2; time ends at 4.
    """

    metadata = {"name": "relay"}  # noqa: RUF012

    def __init__(self, actions=Discrete(3), masks=False):  # noqa: B008
        self.possible_agents, self.actions, self.masks = ["first", "second"], actions, masks
        self.seen = Box(-9, 9, (3,))

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.draw, self.steps, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.observe()

    def observe(self):
        obs = {x: np.float32([x == "second", self.steps, self.draw.random()]) for x in self.agents}
        return obs, {x: {"action_mask": np.arange(3) != self.steps % 3} if self.masks else {} for x in obs}

    def step(self, actions):
        assert list(actions) == self.agents and all(map(self.actions.contains, actions.values()))
        assert not self.masks or self.steps % 3 not in actions.values()
        self.steps += 1
        obs, infos = self.observe()
        terminated = {x: x == "first" and self.steps == 2 for x in obs}
        truncated = dict.fromkeys(obs, self.steps == 4)
        self.agents = [x for x in obs if not terminated[x] and not truncated[x]]
        return obs, {x: 1.0 + (x == "second") for x in obs}, terminated, truncated, infos


def test_the_game_keeps_pettingzoos_rules():
    assert parallel_api_test(Relay(), 10) is None


def rollout_of(plan, state):
    """One episode of each of two environments."""
    with frl.envs.Environments(plan.env, [0], num_envs=2) as envs, frl.disable_jit():
        collector = frl.envs.Collector(frl.population(plan.agent), envs, KEY[None])
        steps = tree.stack([tree.take(collector.step(tree.stack([state]))[0], 0) for _ in range(4)])
    return frl.Rollout(*steps[:6], steps.extras)


def by_hand(rollout, player):
    """What that player lived through, from the game's rules."""
    length, obs, next_obs = 2 + 2 * player, rollout.obs["observation"], rollout.next_obs["observation"]
    ends = (torch.arange(length) == length - 1)[:, None].expand(length, 2)
    obs, action, next_obs, extras = tree.map(
        lambda x: x[:length, :, player], (obs, rollout.action, next_obs, rollout.extras)
    )
    assert obs[..., 1].T.tolist() == (next_obs[..., 1] - 1).T.tolist() == [list(range(length))] * 2
    return frl.Rollout(
        obs,
        action,
        torch.full((length, 2), 1.0 + player),
        ends & (not player),
        next_obs,
        ends & bool(player),
        extras,
    )


@pytest.mark.parametrize("separate", [False, True])
def test_an_update_is_the_plain_agents_on_the_steps_that_were_played(separate):
    arguments = {"hidden": [4], "optimizer": "sgd"}
    plan = make_plan(
        Description(frl.Recipe("a2c", arguments), Relay, None, {}, {"steps": 1, "separate_players": separate})
    )
    plain, state = (
        frl.Recipe("a2c", arguments).build(Box(-9, 9, (3,)), Discrete(3)),
        plan.agent.init(KEY, lr=0.5),
    )
    rollout = rollout_of(plan, state)
    found, own = (
        plan.agent.train_step(state, rollout).variables,
        [by_hand(rollout, player) for player in range(2)],
    )
    if separate:
        firsts = [plain.init(key, lr=0.5) for key in frl.split(KEY, 2)]
        expected = tree.stack([plain.train_step(*x).variables for x in zip(firsts, own, strict=True)])
    else:
        expected = plain.train_step(state, tree.map(lambda *x: torch.cat(x), *own)).variables
    testing.assert_trees_close(found, expected)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (
            frl.Recipe("ppo", {**SMALL, "critic_only": ["state"]}),
            {"normalize_observations": True, "normalize_rewards": True, "pbt_every": 8},
        ),
        (
            frl.Recipe("recurrent-ppo", {**SMALL, "memory_size": 2}),
            {"action_masks": True, "env_kwargs": {"masks": True}, "jit": True},
        ),
    ],
)
@pytest.mark.slow_unless("recipe0")
def test_a_run_resumes_exactly_and_exports(tmp_path, recipe, options, separate):
    options = {**options, "rollout_steps": 4, "num_envs": 2, "separate_players": separate}
    assert train(tmp_path / "whole", recipe, NAME, **options).returns.tolist() == [(2 + 8) / 2] * 2
    with stopped(18, Crash):
        train(tmp_path / "pieces", recipe, NAME, **options)
    frl.resume(tmp_path / "pieces", quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")
    run = frl.load_run(tmp_path / "whole")
    state, obs = tree.take(run.state, 1), testing.sample_space(run.observation_space, KEY, (3,))
    obs["absent"] *= 0
    obs.get("action_mask", torch.zeros(1))[..., -1] = 1
    memory = {"memory": run.agent.init_memory(state, obs)} if run.agent.init_memory else {}
    given = {name: x for name, x in obs.items() if name in ("observation", "action_mask")}
    policy = frl.export(run.agent, state, run.observation_space)
    testing.assert_trees_close(policy(given, *memory.values()), run.agent.act(state, obs, **memory))
    testing.assert_finite(
        run.agent.act(state, {**tree.map(torch.zeros_like, obs), "absent": obs["absent"] + 1}, **memory)
    )


@pytest.mark.parametrize("actions", [Box(-1, 1, (2,)), MultiDiscrete([2, 3])])
def test_other_actions_in_workers(tmp_path, actions):
    result = train(
        tmp_path, frl.Recipe("ppo", SMALL), lambda: Relay(actions), rollout_steps=4, workers=2, steps=8
    )
    assert result.state.step.all()


def test_without_a_state_of_its_own_the_critic_sees_every_observation():
    plan = make_plan(
        Description(frl.Recipe("ppo", {"critic_only": ["state"]}), Relay, None, {}, {"steps": 1})
    )
    obs = plan.env().reset(seed=0)[0]
    assert obs["state"].tolist() == [obs["observation"].ravel().tolist()] * 2


def test_what_cannot_be_trained_is_named(tmp_path, capsys):
    assert cli.main(["train", "dqn", "--env", NAME, "--steps", "4", "--out", str(tmp_path)]) == 2
    assert "needs an on-policy agent" in capsys.readouterr().err
    unequal = type("Unequal", (Relay,), {"action_space": lambda self, agent: Discrete(len(agent))})
    with pytest.raises(frl.InputError, match=r"first has Discrete\(5\) and second has Discrete\(6\)"):
        train(tmp_path, frl.Recipe("ppo"), unequal)
    with pytest.raises(frl.InputError, match="needs a PettingZoo"):
        train(tmp_path, frl.Recipe("ppo"), "CartPole-v1", separate_players=True)
