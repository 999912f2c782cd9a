"""Signals from `info` and from pure environments. Step t of an episode costs t / 2, plus the action."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import functional_rl as frl
from functional_rl.envs import Batched, Environments
from functional_rl.envs.host.adapter import PureAsGymnasium
from functional_rl.envs.host.buffers import Link
from functional_rl.envs.host.signals import POSITION
from functional_rl.envs.pure import worlds
from functional_rl.envs.pure.environment import with_constants, with_frames

SPACES = Box(0, 9, (1,)), Box(-1, 1, (1,))
ACTIONS = np.array([[[0.0], [0.25]], [[0.5], [1.0]]], np.float32)


class Toll(gym.Env):
    observation_space, action_space = SPACES

    def __init__(self, info=None):
        self.info = info

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {"cost": 99, "late": 99}

    def step(self, action):
        self.steps += 1
        cost = self.steps / 2 + float(action[0])
        # A whole number is an int, as where a program writes `0 if is_safe else 0.5`.
        info = {"cost": int(cost) if cost.is_integer() else cost, "late": self.steps == 3}
        info = info if self.info is None or self.steps < 2 else self.info
        return np.full(1, self.steps, np.float32), 1.0, self.steps == 3, False, info


class Tolls:
    device = torch.device("cpu")

    def __init__(self, seeds, mode=AutoresetMode.SAME_STEP, info=None, is_listed=False):
        self.steps, self.autoreset_mode = torch.zeros(len(seeds)), mode
        self.info, self.is_listed = info, is_listed

    def reset(self, seed=None):
        return self.steps.zero_()[:, None], {}

    def step(self, action):
        self.steps = (self.steps + 1) % 4
        info, ended = {"cost": self.steps / 2 + action[:, 0], "late": self.steps == 3}, self.steps == 3
        if ended.all() and self.autoreset_mode is AutoresetMode.SAME_STEP:
            info, self.steps = {"cost": torch.full_like(self.steps, 99), "final_info": info}, self.steps * 0
        if self.is_listed:
            info = [frl.tree.take(info, i) for i in range(len(action))]
        return self.steps[:, None], torch.ones(len(action)), ended, ended & False, self.info or info


def vector(mode, is_listed=False, info=None):
    made = SyncVectorEnv([Toll, functools.partial(Toll, info)], autoreset_mode=mode)
    return gym.wrappers.vector.DictInfoToList(made) if is_listed else made


def tensors(**arguments):
    return Batched(functools.partial(Tolls, **arguments), *SPACES)


SOURCES = {"plain": (Toll, 0, False), "workers": (Toll, 2, False)}
for mode in AutoresetMode:
    for is_listed in (False, True):
        name, has_filler = f"{mode.value}{'-listed' * is_listed}", mode is AutoresetMode.NEXT_STEP
        SOURCES[name] = functools.partial(vector, mode, is_listed), 0, has_filler
        if mode is not AutoresetMode.DISABLED:
            SOURCES[f"tensors-{name}"] = tensors(mode=mode, is_listed=is_listed), 0, has_filler


@pytest.mark.parametrize("name", SOURCES)
def test_each_step_has_its_own_signals(name):
    source, workers, has_filler = SOURCES[name]
    with Environments(source, [0, 1], num_envs=2, workers=workers, signals=("late", "cost")) as envs:
        envs.reset()
        for step in [1, 2, 3, 0, 1, 2] if has_filler else [1, 2, 3, 1, 2, 3]:
            signals = envs.step(ACTIONS).signals
            assert signals["cost"].dtype == np.float32
            assert signals["cost"].tolist() == ((step / 2 + ACTIONS[..., 0]) * bool(step)).tolist()
            assert signals["late"].tolist() == [[step == 3] * 2] * 2


def test_envpool_gives_signals():
    pytest.importorskip("envpool")
    with Environments("envpool/CartPole-v1", [0], signals=["elapsed_step"]) as envs:
        envs.reset()
        count = 0
        for _ in range(30):
            out = envs.step(np.ones((1, 1), np.int64))
            count = (count + 1) * out.valid.item()
            assert out.signals["elapsed_step"].item() == count < 15


def test_a_link_carries_signals_and_an_environment_left_out_has_none():
    with Environments(Toll, [0], num_envs=2, signals=["cost"]) as envs:
        # Not equal to the buffers' own device, so the link has to copy.
        link = Link(envs._buffers, torch.device("cpu", 0))
        envs.reset()
        envs.step(ACTIONS[:1])
        envs.step(ACTIONS[:1], np.array([[False, True]]))
        link.read()
        assert not link.is_direct and link.tensors.signals.tolist() == [[[0], [1.25]]]


BAD = [({}, "'cost' is missing")]
BAD += [({"cost": x}, "'cost'. must be one finite") for x in (np.nan, -np.inf, 1e300, "1", [1, 2], 1j)]


@pytest.mark.parametrize(("info", "message"), BAD)
@pytest.mark.parametrize("kind", ["plain", "vector", "listed"])
def test_a_bad_signal_is_refused_by_name(kind, info, message):
    made = functools.partial(Toll, info)
    source = made if kind == "plain" else lambda: SyncVectorEnv([made, made])
    source = (
        (lambda: vector(AutoresetMode.SAME_STEP, True, info)) if kind == "listed" and not info else source
    )
    with Environments(source, [0, 1], num_envs=2, signals=["cost"]) as envs:
        envs.reset()
        envs.step(ACTIONS)
        with pytest.raises(frl.InputError, match=message):
            envs.step(ACTIONS)


def test_the_error_says_which_environment_of_a_vector_lacks_it():
    with Environments(lambda: vector(AutoresetMode.NEXT_STEP, info={}), [0], signals=["cost"]) as envs:
        envs.reset()
        envs.step(ACTIONS[:1])
        with pytest.raises(frl.InputError, match="'cost' is missing") as caught:
            envs.step(ACTIONS[:1])
    assert getattr(caught.value, POSITION) == 1


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"other": 1}, "'cost' is missing"),
        ({"cost": torch.tensor(0.5)}, "'cost' must have one number for each of the 4"),
        ({"cost": torch.ones(4, 2)}, "must be one finite"),
        ({"cost": torch.tensor([0, 0, torch.nan, 0])}, "must be one finite"),
        ({"cost": torch.ones(4), "_cost": torch.arange(4) > 0}, "'cost' is missing"),
    ],
)
def test_a_bad_signal_of_tensors_is_refused(info, message):
    with Environments(tensors(info=info), [0, 1], num_envs=2, signals=["cost"]) as envs:
        envs.reset()
        with pytest.raises(frl.InputError, match=message):
            envs.step(ACTIONS)


def test_one_name_is_not_a_sequence_of_names():
    with pytest.raises(frl.InputError, match="sequence of names"):
        Environments(Toll, [0], signals="cost")


def pure_toll(signals=lambda cost: {"cost": cost, "late": cost > 1}):
    def step(steps, action, key, settings):
        cost = (steps + 1) * settings["price"] + action[0]
        return steps + 1, (steps + 1)[None], 1.0, steps == 2, signals(cost)

    return frl.pure.Env(
        lambda key, settings: (0.0, torch.zeros(1)), step, *SPACES, 9, {"price": frl.Setting(0.5)}
    )


@pytest.mark.parametrize("frames", [1, 2])
def test_a_pure_environment_gives_signals(frames):
    env = with_constants(pure_toll(), {"price": 0.25})
    env = with_frames(env, frames) if frames > 1 else env
    keys = frl.split(frl.split(frl.key(0), 2), 2)
    world = worlds.reset_all(env, keys, worlds.constants(env, [{}, {}], keys.device))
    advance = frl.jit(functools.partial(worlds.advanced, env))
    for index, step in enumerate([1, 2, 3, 1]):
        world, outcome = advance(world, torch.tensor(ACTIONS), torch.tensor([index] * 2))
        cost = torch.tensor(step / 4 + ACTIONS[..., 0])
        torch.testing.assert_close(outcome.signals, {"cost": cost, "late": (cost > 1).float()})


def test_the_adapter_gives_signals_as_info():
    env = PureAsGymnasium(pure_toll())
    env.reset(seed=0)
    assert env.step(np.ones(1, np.float32))[4] == {"cost": 1.5, "late": 1.0}


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        (lambda cost: cost > 1, "fifth result"),
        (lambda cost: {"cost": cost[None]}, "signal 'cost'"),
        (lambda cost: {"cost": "high"}, "signal 'cost'"),
    ],
)
def test_a_bad_pure_signal_is_refused(signals, message):
    env = PureAsGymnasium(pure_toll(signals))
    env.reset(seed=0)
    with pytest.raises(frl.InputError, match=message):
        env.step(np.ones(1, np.float32))
