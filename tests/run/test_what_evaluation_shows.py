"""An evaluation gives the policy the observations, and takes its actions, as training did."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.monitor import Monitor

import functional_rl as frl
from functional_rl.run.env_sources import check_statistics
from tests.run.scored_toys import (
    HERE,
    Bonus,
    Doubled,
    Echo,
    Halved,
    Shifted,
    Shortened,
    as_an_earlier_version_stored_it,
    echoing,
    trained,
)

DOUBLED, SHIFTED, HALVED = (f"{HERE}:{name}" for name in ("Doubled", "Shifted", "Halved"))


@pytest.mark.parametrize(
    ("names", "options", "action"),
    [
        ([DOUBLED], {}, 0.5),
        ([SHIFTED], {}, 0.5),
        ([HALVED], {}, 0.125),
        ([f"{HERE}:bundle"], {}, 0.5),
        ([f"{HERE}:Shortened", f"{HERE}:Bonus", "TimeLimit max_episode_steps=3"], {}, 0.25),
        ([DOUBLED], {"eval_wrappers": [DOUBLED]}, 0.5),
        ([DOUBLED], {"eval_env": lambda: Doubled(Echo())}, 0.5),
        ([SHIFTED, DOUBLED], {"eval_wrappers": [DOUBLED]}, 1.0),
        ([DOUBLED, SHIFTED], {"eval_wrappers": [DOUBLED]}, 0.75),
        ([DOUBLED], {"eval_as_is": True}, 0.25),
    ],
)
def test_an_eval_env_inherits_just_the_observation_and_action_wrappers(tmp_path, names, options, action):
    row = trained(tmp_path, Echo, wrappers=names, **{"eval_env": Echo, **options})
    assert row["return"] == 6 * action and "unwrapped_return" not in row


def test_a_pure_eval_env_inherits_them_too(tmp_path):
    def step(state, action, key, settings):
        return state, state, action[0], False

    shown = np.full(2, 0.25, np.float32)
    pure = frl.pure.Env(
        lambda key, settings: (shown, shown), step, Echo.observation_space, Echo.action_space, 6
    )
    assert trained(tmp_path, Echo, wrappers=[DOUBLED], eval_env=pure)["return"] == 3


class Late(gym.Wrapper):
    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        obs, *rest = self.env.step(action)
        return -obs if self.steps > 600 else obs, *rest


@pytest.mark.parametrize("wrapper", [Doubled, Shifted, Halved, Late])
def test_an_eval_env_that_lacks_a_wrapper_of_a_factory_is_refused(tmp_path, wrapper):
    with pytest.raises(frl.InputError, match=f"{wrapper.__name__}.*eval_env lacks it.*eval_as_is"):
        trained(tmp_path, lambda: wrapper(Echo()), eval_env=Echo)
    assert not list(tmp_path.iterdir())


def test_each_way_on_from_that_refusal_works_in_a_run_and_in_evaluate(tmp_path):
    def make():
        return Bonus(Monitor(Shortened(Doubled(Echo())), allow_early_resets=False))

    assert trained(tmp_path / "a", make, eval_env=lambda: Doubled(Echo()))["return"] == 3
    assert trained(tmp_path / "b", make, eval_env=Echo, eval_as_is=True)["return"] == 1.5
    with pytest.raises(frl.InputError, match="Doubled"):
        frl.evaluate(tmp_path / "a", echoing(), make, eval_env=Echo)
    assert frl.evaluate(tmp_path / "a", echoing(), make, eval_env=Echo, eval_as_is=True, episodes=1)[0] == 1.5


def test_a_vector_eval_env_cannot_inherit_and_is_refused(tmp_path):
    with pytest.raises(frl.InputError, match="eval_env lacks it"):
        trained(tmp_path, Echo, wrappers=[DOUBLED], eval_env=lambda: SyncVectorEnv([Echo]))


class Standardised(gym.Wrapper):
    """As Stable-Baselines3's VecNormalize does it."""

    def __init__(self, env, training=True):
        super().__init__(env)
        self.obs_rms, self.training = RunningMeanStd(shape=(2,)), training

    def step(self, action):
        obs, *rest = self.env.step(action)
        if self.training:
            self.obs_rms.update(obs[None])
        return np.clip((obs - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + 1e-8), -10, 10), *rest


def transformed(rule):
    """`rule(obs, memory)` keeps its state where no attribute shows it."""
    memory = {"x": 1.0, "calls": 0}

    def change(obs):
        memory["calls"] += 1
        return rule(obs, memory)

    return wrappers.TransformObservation(Echo(), change, None)


def centred(obs, memory):
    memory["x"] += 0.001 * (obs - memory["x"])
    return obs - memory["x"]


def by_the_largest(obs, memory):
    memory["x"] = max(memory["x"], abs(obs).max())
    return obs / memory["x"]


def normalized():
    return wrappers.NormalizeObservation(Echo())


def frozen():
    env = normalized()
    env.update_running_mean = False
    return env


RUNNING = {
    "plain": normalized,
    "around": lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Echo])),
    "inside": lambda: SyncVectorEnv([normalized]),
    "processes": lambda: AsyncVectorEnv([normalized], context="fork"),
    "batched": frl.envs.Batched(
        lambda seeds: SyncVectorEnv([normalized] * len(seeds)), Echo.observation_space, Echo.action_space
    ),
    "sb3": lambda: Standardised(Echo()),
    "average": lambda: transformed(centred),
    "largest": lambda: transformed(by_the_largest),
}
NOISE = np.random.default_rng(0)
STEADY = {
    "frozen": frozen,
    "sb3": lambda: Standardised(Echo(), training=False),
    "noise": lambda: transformed(lambda obs, memory: obs + NOISE.normal(size=2)),
    "more noise": lambda: transformed(lambda obs, memory: obs + memory["calls"] * NOISE.normal(size=2)),
    "clock": lambda: transformed(lambda obs, memory: obs + memory["calls"]),
    "switch": lambda: transformed(lambda obs, memory: obs * (memory["calls"] > 1300)),
}


@pytest.mark.parametrize("name", RUNNING)
def test_running_statistics_of_observations_are_refused(tmp_path, name):
    with pytest.raises(frl.InputError, match=r"running statistics.*normalize_observations"):
        trained(tmp_path / "run", RUNNING[name])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", STEADY)
def test_frozen_statistics_noise_and_schedules_are_not(name):
    check_statistics(STEADY[name]())


@pytest.mark.filterwarnings("ignore:.*(environment|restored)")
def test_an_older_folder_with_running_statistics_opens_and_resumes(tmp_path, monkeypatch):
    trained(tmp_path, normalized, eval_as_is=True)
    as_an_earlier_version_stored_it(tmp_path, monkeypatch)
    assert np.isfinite(frl.resume(tmp_path, echoing(), normalized, steps=18, quiet=True).returns)
    with pytest.raises(frl.InputError, match="statistics no folder holds"):
        frl.evaluate(tmp_path, echoing(), normalized, episodes=1)
    assert np.isfinite(frl.evaluate(tmp_path, echoing(), normalized, episodes=1, eval_as_is=True)[0])


class RefitsAtTheEnd(gym.Wrapper):
    mean, seen = 0.0, ()

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.seen = (*self.seen[-99:], obs)
        self.mean = np.mean(self.seen, 0) if terminated or truncated else self.mean
        return obs - self.mean, reward, terminated, truncated, info


class LearnsAtFirst(gym.ObservationWrapper):
    mean, count = 0.0, 0

    def observation(self, obs):
        if self.count < 300:
            self.count += 1
            self.mean = self.mean + (obs - self.mean) / self.count
        return obs - self.mean


@pytest.mark.parametrize("wrapper", [RefitsAtTheEnd, LearnsAtFirst])
def test_statistics_that_move_only_now_and_then_are_refused(tmp_path, wrapper):
    with pytest.raises(frl.InputError, match="keeps running statistics"):
        trained(tmp_path, lambda: wrapper(gym.make("Pendulum-v1")))
