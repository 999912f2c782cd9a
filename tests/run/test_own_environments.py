"""Arguments, wrappers, a separate evaluation environment and `info`."""

import functools
import signal
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import functional_rl as frl
from tests.run.toys import WALK, Walk, results, rows, stopped, toy, train

HERE = "tests.run.test_own_environments"
FIXED = f"{HERE}:Fixed-v0"


class Fixed(gym.Env):
    """Three steps that each pay `pay`. Every second episode is a success."""

    observation_space, action_space = Walk.observation_space, Walk.action_space

    def __init__(self, pay=100.0, reports=True):
        self.pay, self.reports, self.episodes = pay, reports, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.episodes = 0, 1 if seed is not None else self.episodes + 1
        return np.zeros(2), {}

    def step(self, action):
        self.steps += 1
        info = {"is_success": self.episodes % 2 == 0, "height": 10.0 * self.steps, "name": "text"}
        return np.zeros(2), self.pay, self.steps == 3, False, info if self.reports else {}


class Scaled(gym.Wrapper):
    def __init__(self, env, factor=0.01):
        super().__init__(env)
        self.factor = factor

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * self.factor, *rest


class Twice(gym.Wrapper):
    def step(self, action):
        first, (obs, second, *rest) = self.env.step(action)[1], self.env.step(action)
        return obs, first + second, *rest


if "Fixed-v0" not in gym.registry:
    gym.register("Fixed-v0", Fixed, disable_env_checker=True)


def column(out, name, log="eval.csv"):
    return {row[name] for row in rows(out / log)}


@pytest.mark.filterwarnings("error")
def test_training_sees_scaled_rewards_and_eval_csv_holds_the_true_return(tmp_path):
    train(tmp_path, env=FIXED, wrappers=[f"{HERE}:Scaled", "factor=0.01"], eval_env=FIXED)
    assert column(tmp_path, "episode_return", "metrics.csv") == {"3"} and column(tmp_path, "return") == {
        "300.0"
    }


@pytest.mark.parametrize(
    ("options", "paid", "unwrapped"),
    [
        ({"wrappers": [f"{HERE}:Scaled"]}, "3.0", "300.0"),
        ({"wrappers": ["ClipReward min_reward=-1 max_reward=1"]}, "300.0", None),
        ({"wrappers": ["NormalizeReward"]}, "300.0", None),
        ({"env": lambda: gym.wrappers.TransformReward(Fixed(-2.0), abs)}, "6.0", "-6.0"),
        ({"env": lambda: SyncVectorEnv([lambda: Scaled(Fixed())])}, "3.0", "300.0"),
    ],
)
def test_the_tasks_own_return_is_logged_under_any_reward_wrapper(tmp_path, options, paid, unwrapped):
    train(tmp_path, **{"env": FIXED, "steps": 6, **options})
    logged = {(row["return"], row.get("unwrapped_return")) for row in rows(tmp_path / "eval.csv")}
    assert logged == {(paid, unwrapped)}


@pytest.mark.filterwarnings("error")
def test_other_wrappers_add_no_column(tmp_path):
    train(tmp_path, env=WALK, wrappers=[f"{HERE}:Twice", "TimeLimit", "max_episode_steps=2"])
    assert "unwrapped_return" not in rows(tmp_path / "eval.csv")[0]


@pytest.mark.parametrize("env", [FIXED, Fixed], ids=["id", "function"])
def test_arguments_reach_each_environment_and_are_stored(tmp_path, env):
    more = {
        "env_kwargs": {"pay": 2.0},
        "eval_env": env,
        "eval_env_kwargs": {"pay": np.float64(5)},
        "frame_stack": 2,
    }
    with stopped(13), warnings.catch_warnings():
        train(tmp_path, env=env, **more)
    again = {"env": env, "eval_env": env} if callable(env) else {}
    if again:
        with pytest.raises(frl.InputError, match="pass it again, as eval_env="):
            frl.resume(tmp_path, toy(), env)
    with warnings.catch_warnings(action="ignore"):
        frl.resume(tmp_path, toy(), quiet=True, **again)
    assert column(tmp_path, "episode_return", "metrics.csv") - {""} == {"6"} and column(
        tmp_path, "return"
    ) == {"15.0"}


def vector(mode):
    return lambda: SyncVectorEnv([Fixed], autoreset_mode=mode)


@pytest.mark.parametrize("env", [FIXED, *map(vector, AutoresetMode)])
def test_success_and_chosen_keys_are_logged_after_the_usual_columns(tmp_path, env):
    train(
        tmp_path,
        env=env,
        info_keys=["height", "absent"],
        eval_episodes=20,
        log_every=24,
        settings={"lr": [0.1, 0.2]},
    )
    for log, before in (("eval.csv", "lr"), ("metrics.csv", "signal")):
        last = rows(tmp_path / log)[-1]
        assert list(last.items())[-3:] == [("is_success", "0.5"), ("height", "30"), ("absent", "")]
        assert list(last)[-4] == before


def test_an_environment_that_reports_nothing_gets_no_column(tmp_path):
    train(tmp_path, env=FIXED, env_kwargs={"reports": False})
    assert list(rows(tmp_path / "eval.csv")[0]) == ["member", "seed", "step", "return", "return_std"]


class Reporting(gym.Wrapper):
    def step(self, action):
        obs, reward, *flags, _ = self.env.step(action)
        return obs, reward, *flags, {"is_success": obs[0] > 0, "place": obs[0]}


def test_logged_keys_resume_exactly(tmp_path):
    run = functools.partial(train, wrappers=[f"{HERE}:Reporting"], info_keys=["place"], log_every=12)
    run(tmp_path / "whole")
    with stopped(11, signal.SIGTERM):
        run(tmp_path / "pieces")
    frl.resume(tmp_path / "pieces", toy(), quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


class Wider(Fixed):
    observation_space = Box(-1, 1, (5,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_kwargs": {"pya": 1}}, "cannot make the environment.*pya"),
        ({"env_kwargs": {"pay": print}}, "env_kwargs must be a table of names and plain values"),
        ({"env_kwargs": "pay=1"}, "env_kwargs must be a table"),
        ({"wrappers": "ClipAction"}, "wrappers must be a list of words"),
        ({"wrappers": ["ClipActions"]}, "Did you mean 'ClipAction'"),
        ({"wrappers": ["factor=2"]}, "must start with a wrapper's name"),
        ({"wrappers": ["TimeLimit"]}, "cannot apply the wrapper TimeLimit.*max_episode_steps"),
        ({"wrappers": [f"{HERE}:Absent"]}, "has no function Absent"),
        ({"wrappers": ["absent_module:wrap"]}, "cannot import"),
        ({"eval_env": Wider}, "eval_env has the spaces"),
        ({"eval_env_kwargs": {"pay": 1}}, "no effect without eval_env"),
        ({"info_keys": ["return"]}, "cannot be a column"),
        ({"info_keys": ["=1+1"]}, "cannot be a column"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path / "run", env=FIXED, **options)
    assert not (tmp_path / "run").exists()


def test_a_key_that_is_no_number_is_named(tmp_path):
    with pytest.raises(frl.InputError, match=r"info\['name'\] must be one number"):
        train(tmp_path, env=FIXED, info_keys=["name"])
