"""When a player is out, what its game's end means for it, and what the players' infos add up to."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec

import functional_rl as frl
from functional_rl import testing, tree
from functional_rl.envs.host.teams import Team
from functional_rl.run.description import Description
from functional_rl.run.plan_building import make_plan
from tests.envs.test_teams import KEY, Relay, rollout_of
from tests.run.toys import rows, train

PPO = frl.Recipe("ppo", {"hidden": [2], "epochs": 1})
SHORT = {"rollout_steps": 4, "steps": 4, "seeds": 1}


class Scripted(ParallelEnv):
    """Each step of the script has who is listed, who is terminated and who is truncated after it.

    It pays everyone 1 and reports the step, and looks up the action of each listed player.
    """

    metadata, possible_agents, render_mode = {}, ["a", "b"], None

    def __init__(self, *script, shows_last=True):
        self.script, self.shows_last = script, shows_last

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.moved = ["a", "b"], 0, []
        return {x: np.float32([0]) for x in "ab"}, {x: {} for x in "ab"}

    def step(self, actions):
        assert all(actions[x] in (0, 1) for x in self.agents)
        self.moved.append("".join(actions))
        listed, *flags = self.script[self.t]
        self.agents, self.t = list(listed), self.t + 1
        obs = {x: np.float32([self.t]) for x in ("ab" if self.shows_last else listed)}
        infos = {x: {"t": self.t, "is_success": x == "b", "name": x} for x in "ab"}
        return obs, dict.fromkeys("ab", 1.0), *({x: x in own for x in "ab"} for own in flags), infos


def played(game):
    """For each player, its reward and its flags at each step; and the team's last flags and info."""
    team = Team(game, masks=False, joint_state=False)
    team.reset(seed=0)
    steps = [team.step([0, 0]) for _ in game.script]
    assert not any(x[2] or x[3] for x in steps[:-1])
    return np.array([x[0]["last_step"] for x in steps]).swapaxes(0, 1).tolist(), *steps[-1][2:]


ON, OUT, FELL, CUT = [1, 0, 0], [0, 0, 0], [1, 1, 0], [1, 0, 1]


@pytest.mark.parametrize(
    ("script", "wanted", "moved", "is_cut"),
    [
        ([("ab", "a", ""), ("ab", "", ""), ("ab", "b", "")], [[FELL, OUT, OUT], [ON, ON, FELL]], "ab b b", 0),
        ([("ab", "", "a"), ("ab", "b", "a")], [[CUT, OUT], [ON, FELL]], "ab b", 0),
        ([("b", "", ""), ("", "", "")], [[FELL, OUT], [ON, FELL]], "ab b", 0),
        ([("", "", "a")], [[CUT], [CUT]], "ab", 1),
        ([("b", "a", ""), ("ab", "", ""), ("", "", "ab")], [[FELL, ON, CUT], [ON, ON, CUT]], "ab b ab", 1),
    ],
    ids=["stays listed", "stays flagged", "no flags", "one flag for all", "comes back"],
)
def test_each_players_episode_ends_once(script, wanted, moved, is_cut):
    assert played(game := Scripted(*script))[:3] == (wanted, not is_cut, is_cut)
    assert game.moved == moved.split()


def update_from(*script, **options):
    recipe = frl.Recipe("a2c", {"hidden": [2], "optimizer": "sgd"})
    plan = make_plan(Description(recipe, lambda: Scripted(*script, **options), None, {}, {"steps": 1}))
    state = plan.agent.init(KEY, lr=0.5)
    rollout = rollout_of(plan, state)
    return state, rollout, plan.agent.train_step(state, rollout).variables


def test_a_game_that_just_stops_teaches_what_one_with_flags_does():
    first = ("ab", "", "")
    testing.assert_trees_equal(update_from(first, ("", "", ""))[2], update_from(first, ("", "ab", ""))[2])


def test_a_time_out_without_a_last_observation_is_not_learnt_from():
    state, rollout, found = update_from(("ab", "", ""), ("", "", "ab"), shows_last=False)
    # What is left is the first step of each episode, cut after it.
    parts = rollout.obs["observation"], rollout.action, rollout.next_obs["observation"], rollout.extras
    obs, action, next_obs, extras = tree.map(lambda x: x[::2].flatten(1, 2), parts)
    yes = torch.ones(2, 4, dtype=torch.bool)
    plain = frl.Recipe("a2c", {"hidden": [2], "optimizer": "sgd"}).build(Box(0, 9, (1,)), Discrete(2))
    wanted = plain.train_step(state, frl.Rollout(obs, action, yes.float(), ~yes, next_obs, yes, extras))
    testing.assert_trees_close(found, wanted.variables)


def test_the_logged_info_is_the_mean_of_each_players_last(tmp_path):
    def game():
        return Scripted(("b", "a", ""), ("b", "", ""), ("b", "", ""), ("b", "b", ""))

    train(tmp_path, PPO, game, info_keys=["t"], **SHORT)
    for name, total in (("eval.csv", "return"), ("metrics.csv", "episode_return")):
        assert [float(rows(tmp_path / name)[-1][x]) for x in (total, "t", "is_success")] == [2.5, 2.5, 0.5]
    with pytest.raises(frl.InputError, match=r"info\['name'\] must be one number"):
        train(tmp_path / "text", PPO, game, info_keys=["name"], **SHORT)


class Coins(gym.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, coins):
        self.info = {"coins": coins, "is_success": True} if coins else {}

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([1]), 1.0, True, False, self.info


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_environments_list_of_infos_is_read(tmp_path, mode):
    def make():
        makers = [lambda n=n: Coins(n) for n in (0, 2, 6, 0)]
        return gym.wrappers.vector.DictInfoToList(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode))

    train(tmp_path, PPO, make, info_keys=["coins"], eval_episodes=4, **SHORT | {"steps": 16})
    assert [float(rows(tmp_path / "eval.csv")[-1][x]) for x in ("coins", "is_success")] == [4, 0.5]


class Offering(Relay):
    def __init__(self, offer):
        super().__init__(masks=True)
        self.action_masks = lambda: offer({x: np.arange(3) != self.steps % 3 for x in self.agents})

    def observe(self):
        return super().observe()[0], {}


def unlisted():
    game = Relay()
    del game.possible_agents
    return game


class Unequal(Relay):
    def action_space(self, agent):
        return Discrete(2 + (agent == "second"))


class Padded(BaseParallelWrapper):
    def action_space(self, agent):
        return Discrete(3)


def in_turns():
    game = Scripted(("ab", "", ""), ("", "ab", ""))
    game.metadata = {"is_parallelizable": True}
    return parallel_to_aec(game)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (unlisted, {}, "in possible_agents; set that in its __init__"),
        (
            lambda: Scripted(("abc", "", "")),
            {},
            "c is in the environment's agents; add it to possible_agents",
        ),
        (in_turns, {}, "aec_to_parallel"),
        (Unequal, {}, "name it in --wrappers"),
        (Relay, {"action_masks": True}, r"or a method action_masks\(\)"),
        (lambda: Offering(list), {"action_masks": True}, "return a dict with each player's mask"),
        (lambda: Offering(lambda masks: {}), {"action_masks": True}, "no mask for first"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, env, options, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, PPO, env, **SHORT, **options)


@pytest.mark.parametrize(
    ("env", "options", "wanted"),
    [
        (lambda: aec_to_parallel(in_turns()), {}, 2),
        (Unequal, {"wrappers": [f"{__name__}:Padded"]}, 5),
        (lambda: Offering(dict), {"action_masks": True}, 5),
    ],
)
def test_its_advice_works(tmp_path, env, options, wanted):
    assert train(tmp_path, PPO, env, **SHORT, **options).returns.tolist() == [wanted]
