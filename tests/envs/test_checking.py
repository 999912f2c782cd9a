"""Environments that break Gymnasium's rules are refused if they would corrupt a run, and else warned of."""

import random
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from functional_rl.envs.checks import checking
from tests.run.toys import Walk, results, stopped, toy, train

pytestmark = pytest.mark.filterwarnings("error:the environment")
GLOBALS = {
    "numpy.random": np.random.random,
    "Python's random": random.random,
    "torch's global": lambda: float(torch.rand(())),
}


def changed(step=lambda *result: result, reset=lambda *result: result, **attributes):
    methods = {
        "step": lambda self, action: step(*Walk.step(self, action)),
        "reset": lambda self, **kwargs: reset(*Walk.reset(self, **kwargs)),
    }
    return type("Changed", (Walk,), {**methods, **attributes})


def rewarded(draw):
    return changed(lambda obs, _, *rest: (obs, draw(), *rest))


ONE = Walk()
REFUSED = {
    r"reset must return \(observation, info\)": changed(reset=lambda obs, info: obs),
    r"step must return \(observation, reward, terminated": changed(lambda *result: result[:4]),
    "step raised ValueError.*migration guide": lambda: gym.wrappers.TimeLimit(changed(lambda *x: x[:4])(), 9),
    "reset must take a seed": type("Old", (Walk,), {"reset": lambda self: None}),
    "reward must be one number, got array": rewarded(lambda: np.ones(2)),
    "reward must be one number, got None": rewarded(lambda: None),
    r"shape \(1,\), but its space says \(2,\)": changed(lambda obs, *rest: (obs[:1], *rest)),
    "same environment twice": lambda: ONE,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_corrupt_a_run_is_refused_before_its_folder_is_written(tmp_path, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path / "run", env=REFUSED[message], seeds=1)
    assert not list(tmp_path.iterdir())


class Lives(Walk):
    life = 0

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.life += 1
        return np.array([self.place, self.life]), {}


WARNED = {
    "two different episodes from one seed": rewarded(np.random.default_rng().random),
    "remembers earlier episodes": Lives,
}


@pytest.mark.parametrize("message", WARNED)
def test_the_rest_trains_with_a_warning(tmp_path, message):
    with pytest.warns(UserWarning, match=message):
        assert np.isfinite(train(tmp_path, env=WARNED[message], steps=6).returns).all()


@pytest.mark.parametrize(
    "env", [*map(rewarded, GLOBALS.values()), changed(observation_space=Box(-1, 1, (2,)))]
)
def test_global_generators_and_the_bounds_of_a_box_need_no_warning(tmp_path, env):
    assert np.isfinite(train(tmp_path, env=env, steps=6).returns).all()


def test_a_discrete_observation_that_leaves_its_space_later_is_refused(tmp_path):
    class Counting(gym.Env):
        observation_space, action_space = Discrete(9), Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return 0, {}

        def step(self, action):
            self.steps += 1
            return self.steps, 0.0, self.steps == 9, False, {}

    with pytest.raises(frl.InputError, match=r"with 9, outside its space Discrete\(9\)"):
        train(tmp_path, frl.Recipe("dqn", {"hidden": [2]}), Counting, steps=10, warmup=4)


@pytest.mark.parametrize("draw", [lambda: 1.0, np.random.random])
def test_the_check_changes_no_number(tmp_path, monkeypatch, draw):
    for name in ("checked", "unchecked"):
        np.random.seed(0)
        with warnings.catch_warnings(action="ignore"):
            train(tmp_path / name, env=rewarded(draw))
        monkeypatch.setattr(checking, "check", lambda *args, **kwargs: None)
    assert results(tmp_path / "checked") == results(tmp_path / "unchecked")


@pytest.mark.parametrize("draw", GLOBALS.values())
def test_workers_draw_different_numbers_from_global_generators_and_repeat_them(draw):
    def first_observations():
        env = changed(reset=lambda obs, info: (np.array([draw(), 0]), info))
        with frl.envs.Environments(env, [0, 1], num_envs=2, workers=True) as envs:
            return envs.reset()[0][..., 0].flatten().tolist()

    assert len(set(seen := first_observations())) == 4 and seen == first_observations()


class OwnGenerator(Walk):
    """Like MinAtar's, it keeps a second generator, which only a seed sets."""

    def reset(self, *, seed=None, options=None):
        self.game = self.game if seed is None else np.random.RandomState(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.game.random()
        return super().step(action)


def test_a_seed_above_32_bits_reaches_a_simulator_that_refuses_it(tmp_path):
    assert len(set(train(tmp_path, env=OwnGenerator, first_seed=123_456_789).returns)) == 2


def test_a_resume_that_cannot_be_exact_says_so(tmp_path):
    with stopped(13):
        train(tmp_path, env=OwnGenerator)
    with pytest.warns(UserWarning, match=r"random generator of its own, env\.game"):
        frl.resume(tmp_path, toy(), OwnGenerator, quiet=True)


@pytest.mark.parametrize("loop", [{}, {"overlap": 2}, {"workers": 2}])
@pytest.mark.parametrize(("part", "what"), [(0, "an observation"), (1, "a reward")])
def test_a_number_that_is_not_finite_is_blamed_on_its_environment(tmp_path, part, what, loop):
    class Spoiled(Walk):
        steps = 0

        def reset(self, *, seed=None, options=None):
            self.is_second = seed == 2 << 16 if seed is not None else self.is_second
            return super().reset(seed=seed)

        def step(self, action):
            self.steps, result = self.steps + 1, list(super().step(action))
            result[part] = result[part] + (np.inf if self.is_second and self.steps == 7 else 0)
            return result

    with pytest.warns(UserWarning, match=rf"member 1 \(seed 1\) returned {what} .* at step 7"):
        train(tmp_path, env=Spoiled, **loop)


@pytest.mark.parametrize("env", ["Blackjack-v1", "FrozenLake-v1"])
def test_discrete_observations_can_be_stacked(tmp_path, env):
    result = train(
        tmp_path, frl.Recipe("dqn", {"hidden": [4]}), env, frame_stack=2, warmup=4, batch_size=2, steps=8
    )
    assert result.state.step.all() and np.isfinite(result.returns).all()


@pytest.mark.parametrize("seed", [0, 1 << 16], ids=["training", "evaluation"])
def test_a_first_observation_that_is_not_finite_is_blamed_too(tmp_path, seed):
    class Spoiled(Walk):
        action_space = Discrete(2)

        def reset(self, **kwargs):
            obs, info = super().reset(**kwargs)
            return obs * (np.nan if kwargs.get("seed") == seed else 1), info

        def step(self, action):
            return super().step([action])

    with pytest.warns(UserWarning, match="returned an observation that is NaN"):
        train(tmp_path, frl.Recipe("dqn"), Spoiled, steps=6, seeds=1, warmup=2)


class Particular(Walk):
    """It allows two copies at a time and no reset in mid-episode, and its info is no dict."""

    copies, left, is_strict = 0, 0, True

    def __init__(self):
        if Particular.copies == 2:
            raise OSError("no licence left")
        Particular.copies += 1

    def reset(self, **kwargs):
        assert not (self.is_strict and self.left)
        return super().reset(**kwargs)[0], types.MappingProxyType({})

    def close(self):
        Particular.copies -= 1


def test_what_only_spare_copies_would_run_into_is_no_fault(tmp_path, monkeypatch):
    with stopped(3):
        train(tmp_path, env=Particular, seeds=1, steps=6, eval_env=Walk, checkpoint_every=1)
    monkeypatch.setattr(Particular, "is_strict", False)
    assert frl.resume(tmp_path, toy(), Particular, eval_env=Walk, quiet=True).state.step.tolist() == [2]
