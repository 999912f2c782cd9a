"""Evaluations score the task, whatever helps in training, and always end."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers.base_parallel import BaseParallelWrapper
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv

import functional_rl as frl
from functional_rl import cli
from functional_rl.envs.host import cuts
from functional_rl.envs.host.scored import Scored
from functional_rl.run.env_sources import sources_of
from tests.run.scored_toys import (
    HERE,
    Bonus,
    Echo,
    Game,
    as_an_earlier_version_stored_it,
    echoing,
    last_row,
    trained,
)
from tests.run.toys import rows, train

CLIP = "ClipReward min_reward=-1 max_reward=1"
DQN = frl.Recipe("dqn", {"hidden": [2]})


def atari():
    return ClipRewardEnv(EpisodicLifeEnv(Game()))


def vector(make, kind=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP):
    return kind([make] * 2, autoreset_mode=mode, **{"context": "fork"} if kind is AsyncVectorEnv else {})


def batched(make):
    spaces = Game.observation_space, Game.action_space
    return frl.envs.Batched(lambda seeds: SyncVectorEnv([make] * len(seeds)), *spaces)


class Preprocessing(wrappers.AtariPreprocessing):
    """Gymnasium's own step, without the pictures, which need OpenCV."""

    def __init__(self, env):
        gym.Wrapper.__init__(self, env)
        self.terminal_on_life_loss, self.frame_skip, self.noop_max, self.grayscale_obs = True, 1, 0, True
        self.obs_buffer, self.unwrapped.getScreenGrayscale = np.zeros((2, 1)), len

    def _get_obs(self):
        return self.unwrapped.shown()


AIDED = {
    "factory": atari,
    "cleanrl": lambda: wrappers.TransformReward(
        wrappers.NormalizeReward(Game()), lambda r: np.clip(r, -10, 10)
    ),
    "sign": lambda: wrappers.TransformReward(Game(), np.sign),
    "preprocessing": lambda: Preprocessing(Game()),
    "inside": lambda: vector(atari),
    "processes": lambda: vector(atari, AsyncVectorEnv),
    "around": lambda: wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(vector(Game)), -1, 1),
    "batched": batched(atari),
}


@pytest.mark.parametrize("name", AIDED)
def test_an_aid_helps_in_training_and_the_whole_game_is_scored(tmp_path, name):
    row = trained(tmp_path, AIDED[name], steps=24, log_every=24)
    assert row["return"] == 120 and "unwrapped_return" not in row
    assert float(rows(tmp_path / "metrics.csv")[-1]["episode_return"]) != 120


def test_a_registered_id_and_an_eval_env_lose_their_aids_too(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Aided-v0", gym.envs.registration.EnvSpec("Aided-v0", atari))
    assert trained(tmp_path, Game, eval_env="Aided-v0")["return"] == 120


def test_rankings_best_weights_later_scores_and_videos_are_of_the_whole_game(tmp_path):
    from PIL import Image

    def make(**mode):
        return ClipRewardEnv(EpisodicLifeEnv(Game(**mode)))

    out, video = tmp_path / "run", tmp_path / "game.gif"
    trained(out, make, seeds=4, pbt_every=6, keep_best=True)
    assert {row["return"] for row in rows(out / "lineage.csv")} == {"120.0"}
    scores = frl.evaluate(out, echoing(), make, episodes=2, best=True, member=0, video=video)
    with Image.open(video) as film:
        assert scores[0].tolist() == [120, 120] and not scores.unwrapped and film.n_frames == 6


class LastReward(gym.Wrapper):
    observation_space = Box(-9, 9, (1,), np.float64)

    def reset(self, **kwargs):
        return np.ones(1), self.env.reset(**kwargs)[1]

    def step(self, action):
        _, reward, *rest = self.env.step(action)
        return np.array([reward], float), reward, *rest


def test_a_policy_that_sees_its_last_reward_still_sees_the_clipped_one(tmp_path):
    row = trained(tmp_path, lambda: LastReward(wrappers.ClipReward(Echo(), 0, 0.5)))
    assert row["return"] == 1 + 5 * 0.5


def test_an_object_that_outlives_the_run_gets_its_aids_back(tmp_path):
    env = atari()
    assert trained(tmp_path, Game, eval_env=lambda: env, eval_episodes=1, workers=1)["return"] == 120
    env.reset()
    assert env.step(np.zeros(1))[1] == 1


@pytest.mark.parametrize(
    "options",
    [{"wrappers": [CLIP], "score_wrapped": True}, {"eval_env": Game, "eval_wrappers": [CLIP]}],
    ids=["option", "named"],
)
def test_a_user_who_means_the_clipped_score_gets_both(tmp_path, options):
    row = trained(tmp_path, Game, **options)
    assert (row["return"], row["unwrapped_return"]) == (6, 120)


def test_an_older_folder_goes_on_with_its_own_score_and_is_evaluated_on_the_task(tmp_path, monkeypatch):
    trained(tmp_path, Game, wrappers=[CLIP], score_wrapped=True)
    as_an_earlier_version_stored_it(tmp_path, monkeypatch)
    frl.resume(tmp_path, echoing(), Game, steps=24, quiet=True)
    assert [last_row(tmp_path)[x] for x in ("step", "return", "unwrapped_return")] == [24, 6, 120]
    assert frl.evaluate(tmp_path, echoing(), Game, episodes=1)[0] == 120


def late():
    return Bonus(Game(length=40), start=39)


SHAPED = {
    "plain": late,
    "clipped": lambda: ClipRewardEnv(late()),
    **{mode.name: functools.partial(vector, late, mode=mode) for mode in AutoresetMode},
    "processes": lambda: vector(late, AsyncVectorEnv, AutoresetMode.SAME_STEP),
    "around": lambda: wrappers.vector.TransformReward(vector(lambda: Game(40)), lambda r: r + 0.05),
    "batched": batched(late),
}


@pytest.mark.parametrize("name", SHAPED)
def test_any_other_change_of_rewards_is_scored_with_the_unwrapped_return_beside_it(tmp_path, name):
    row = trained(tmp_path, SHAPED[name])
    assert (row["return"], row["unwrapped_return"]) == (pytest.approx(802), 800)


def test_evaluate_shows_the_unwrapped_return(tmp_path, capsys):
    trained(
        tmp_path, f"{HERE}:Game", frl.Recipe("ddpg", {"hidden": [2]}), wrappers=[f"{HERE}:Bonus"], warmup=9
    )
    scores = frl.evaluate(tmp_path, episodes=1)
    assert (scores[0], scores.unwrapped) == (126, {0: 120})
    assert cli.main(["evaluate", str(tmp_path), "--episodes", "1"]) == 0
    assert "unwrapped_return" in (said := capsys.readouterr().out) and "120" in said


class Pair(ParallelEnv):
    """Two steps, which pay one player 10 and the other 30."""

    possible_agents, metadata = ("a", "b"), {}

    def observation_space(self, agent):
        return Game.observation_space

    def action_space(self, agent):
        return Game.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["a", "b"], 0
        return {x: np.zeros(2) for x in "ab"}, {x: {} for x in "ab"}

    def step(self, actions):
        self.steps += 1
        self.agents = self.agents * (self.steps < 2)
        flags = dict.fromkeys("ab", not self.agents), dict.fromkeys("ab", False)
        return {x: np.zeros(2) for x in "ab"}, {"a": 10.0, "b": 30.0}, *flags, {x: {} for x in "ab"}


class Taxed(BaseParallelWrapper):
    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, {name: x - 1 for name, x in rewards.items()}, *rest


def test_a_team_is_scored_without_its_clip_and_beside_its_unwrapped_return(tmp_path):
    clip = "pettingzoo.utils.wrappers.clip_reward:ClipRewardParallelV1"
    ppo = frl.Recipe("ppo", {"hidden": [2], "epochs": 1})
    row = trained(tmp_path, lambda: Taxed(Pair()), ppo, wrappers=[clip], rollout_steps=12)
    assert (row["return"], row["unwrapped_return"]) == (38, 40)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_aids_of_envpool_are_off_unless_they_are_asked_for():
    pytest.importorskip("envpool")

    def options_on(**given):
        sources = sources_of("envpool/Pong-v5", {"env_kwargs": on, **given}, False)
        return [[name for name in on if x.make.pool_config[name]] for x in sources]

    on = {"reward_clip": True, "episodic_life": True}
    assert options_on() == [list(on), []]
    assert options_on(score_wrapped=True) == [list(on)] * 2
    assert options_on(eval_env="envpool/Pong-v5", eval_env_kwargs={"reward_clip": True})[1] == ["reward_clip"]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_pool_that_a_function_made_with_an_aid_is_refused():
    envpool = pytest.importorskip("envpool")
    make = functools.partial(envpool.make_gymnasium, "Pong-v5", reward_clip=True)
    with pytest.raises(frl.InputError, match=r"reward_clip.*envpool/ID.*score_wrapped"):
        Scored(make, keeps_aids=False).source()
    Scored(make, keeps_aids=True).source().close()


def forgetful(**arguments):
    """It declares a limit of 4 steps, and never ends."""
    env = Game(np.inf, **arguments)
    env.spec = gym.envs.registration.EnvSpec("Forgetful-v0", Game, max_episode_steps=4)
    return env


@pytest.mark.parametrize("env", [forgetful, lambda: vector(forgetful)], ids=["plain", "vector"])
def test_a_limit_that_is_not_kept_gives_way_to_the_cap(tmp_path, env):
    with pytest.warns(UserWarning, match="limit of 4 steps but does not keep it"):
        assert trained(tmp_path, env, eval_max_steps=10)["return"] == 200


def test_a_limit_that_is_kept_may_be_longer_than_the_cap(tmp_path):
    limited = functools.partial(vector, lambda: wrappers.TimeLimit(Game(np.inf), 9), AsyncVectorEnv)
    assert trained(tmp_path, limited, eval_max_steps=5)["return"] == 180


@pytest.fixture
def short_cap(monkeypatch):
    monkeypatch.setattr(cuts, "USUAL_CAP", 30)
    monkeypatch.setattr(cuts, "_WATCHED", 10)


@pytest.mark.usefixtures("short_cap")
def test_the_usual_cap_cuts_an_episode_that_is_stuck(tmp_path):
    with pytest.warns(UserWarning, match="cut at 30 steps"):
        row = trained(tmp_path, lambda: Game(np.inf, -1.0), eval_episodes=12)
    assert (row["return"], row["cut_episodes"]) == (-30, 12)


class Travelling(Game):
    def shown(self):
        return np.full(2, self.steps / 100)


@pytest.mark.usefixtures("short_cap")
@pytest.mark.parametrize(("kind", "pay"), [(Game, 1.0), (Travelling, -1.0)])
def test_it_stops_the_run_at_one_that_gets_somewhere_until_the_user_chooses(tmp_path, kind, pay):
    env = functools.partial(kind, 40, pay)
    with pytest.raises(frl.InputError, match=r"passed 30 steps.*eval_max_steps.*Saved at step 12"):
        trained(tmp_path, env)
    assert frl.resume(tmp_path, echoing(), env, eval_max_steps=100, quiet=True).returns == 40 * pay
    assert frl.evaluate(tmp_path, echoing(), env, episodes=1, eval_max_steps=100)[0] == 40 * pay


class Blinding(Game):
    action_space = Discrete(2)

    def shown(self):
        return np.full(2, np.nan if self.steps == 3 else 0.0)


def blinding_step(steps, action, key, settings):
    return steps + 1, torch.where(steps == 2, torch.nan, torch.zeros(2)), 20.0, False


SPACES = Game.observation_space, Discrete(2)
BLINDING = frl.pure.Env(lambda key, settings: (0, torch.zeros(2)), blinding_step, *SPACES, 6)
SIGHTED = dataclasses.replace(BLINDING, max_steps=2)


@pytest.mark.parametrize(
    "env", [Blinding, BLINDING, lambda: Blinding(2, np.inf)], ids=["host", "pure", "inf"]
)
def test_a_choice_from_nan_or_an_infinite_reward_gives_no_score(tmp_path, env):
    with pytest.warns(UserWarning, match="NaN or infinite"):
        result = train(tmp_path, DQN, SIGHTED, eval_env=env, seeds=1, steps=12, warmup=2, batch_size=2)
    assert np.isnan(result.returns).all()


def windy_step(state, action, key, settings):
    return state, state, settings["wind"], True


WINDY = frl.pure.Env(
    lambda key, settings: (torch.zeros(2),) * 2, windy_step, Box(-1, 1, (2,)), Game.action_space, 5,
    {"wind": frl.Setting(1.0)},
)  # fmt: skip


@pytest.mark.parametrize("env", [WINDY, f"{__name__}:WINDY"], ids=["object", "name"])
def test_a_pure_eval_env_has_its_default_constants_even_if_it_is_env(tmp_path, env):
    grid = {"settings": {"wind": [2.0, 5.0]}, "seeds": 1, "steps": 6}
    assert train(tmp_path / "own", echoing(), env=env, **grid).returns.tolist() == [2, 5]
    assert train(tmp_path / "given", echoing(), env=env, eval_env=env, **grid).returns.tolist() == [1, 1]
    again = frl.resume(tmp_path / "given", echoing(), env, eval_env=env, steps=8, quiet=True)
    scores = frl.evaluate(tmp_path / "own", echoing(), env, eval_env=env, episodes=1)
    assert again.returns.tolist() == [scores[0], scores[1]] == [1, 1]
