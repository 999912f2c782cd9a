"""An environment that draws from a global generator has a stream of its own."""

import json
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import functional_rl as frl
from functional_rl.envs.host import global_generators, streams
from tests.run.toys import Walk, results, stopped, toy, train

pytestmark = pytest.mark.filterwarnings("error:.*environment")


def draws():
    """Each leaves a spare normal number behind at every other call."""
    return np.array([np.random.normal(), random.gauss(), torch.randn((), dtype=torch.float64).item()])


def seed_all(seed):
    np.random.seed(seed), random.seed(seed), torch.manual_seed(seed)


class Noise(gym.Env):
    """It shows its draws: from the constructor at a reset, and new ones from the step `first` on."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))

    def __init__(self, first=0):
        self.first, self.made = first, draws().astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.steps if seed is None else 0
        return self.made, {}

    def step(self, action):
        self.steps += 1
        obs = draws() if self.steps > self.first else np.zeros(3)
        return obs.astype(np.float32), 0.0, self.steps % 3 == 0, False, {}


def shown(env, seeds, steps=8, **options):
    """[P, N, 1 + steps, 3], while the user draws between the steps."""
    with frl.envs.Environments(env, seeds, **{"num_envs": 2, **options}) as envs:
        seen = envs.reset()
        for _ in range(steps):
            draws()
            seen += envs.step(np.zeros((*envs.shape, 1), np.float32)).next_obs
    return np.stack(seen, 2)


def same_step(kind, envs):
    return kind(envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


@pytest.mark.parametrize("first", [0, 6], ids=["at once", "late"])
def test_a_stream_follows_from_its_seed_alone(first):
    def env():
        return Noise(first)

    alone = shown(env, [1])[0]
    for workers in (0, 1, 3):
        together = shown(env, [0, 1], workers=workers)
        np.testing.assert_array_equal(together[1], alone)
    drawn = together[together != 0]
    assert len(set(drawn)) == len(drawn) == 4 * 3 * (9 - first)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.slow_unless("^(?!Async)")
def test_each_environment_of_a_vector_has_the_stream_of_a_plain_one(kind):
    plain = shown(Noise, [0, 1])[:, :, 1:]
    np.testing.assert_array_equal(shown(lambda: same_step(kind, [Noise] * 2), [0, 1])[:, :, 1:], plain)
    spaces = Noise.observation_space, Noise.action_space
    one_for_all = frl.envs.Batched(lambda seeds: same_step(kind, [Noise] * len(seeds)), *spaces)
    np.testing.assert_array_equal(shown(one_for_all, [0, 1])[:, :, 1:], plain)


class SeedsThem(Noise):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            seed_all(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize("way", ["in place", "by setters"])
def test_an_environment_that_seeds_them_draws_what_it_would_in_a_program_of_its_own(monkeypatch, way):
    assert global_generators.read is not global_generators.read_slowly
    if way == "by setters":
        for name, function in global_generators.SLOWLY._asdict().items():
            monkeypatch.setattr(global_generators, name, function)
    seen = shown(SeedsThem, [0])[0, :, 1:]
    for seed in range(2):
        seed_all(seed)
        np.testing.assert_array_equal(seen[seed], np.float32([draws() for _ in range(8)]))


def test_a_copy_that_misses_a_part_of_the_state_is_not_used():
    access = global_generators._Access(np.random.get_state, np.random.set_state, lambda state: False)
    assert not global_generators._brings_back_all(access)


def test_only_gymnasiums_own_code_goes_without_a_stream():
    assert streams.is_all_gymnasiums(gym.make("CartPole-v1"))
    assert streams.is_all_gymnasiums(gym.make_vec("CartPole-v1", 2, "sync"))

    def noisy():
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: draws(), None)

    np.testing.assert_array_equal(shown(noisy, [0, 1])[1], shown(noisy, [1])[0])


class Gusty(Walk):
    def __init__(self):
        self.slope = draws().sum()

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return obs + draws()[:2], info

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.slope + draws().sum(), *rest


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_a_run_leaves_the_users_generators_as_it_found_them(tmp_path, bits):
    usual, later = np.random.get_bit_generator(), []
    try:
        for has_run in (False, True):
            np.random.set_bit_generator(usual if bits is np.random.MT19937 else bits())
            seed_all(5), draws()
            if has_run:
                train(tmp_path, env=Gusty, steps=6)
            later.append([draws(), draws()])
    finally:
        np.random.set_bit_generator(usual)
    np.testing.assert_array_equal(*later)


@pytest.mark.parametrize("loop", [{}, {"workers": 2}, {"overlap": 2}])
def test_such_a_run_resumes_exactly(tmp_path, loop):
    train(tmp_path / "whole", env=Gusty, **loop)
    with stopped(13):
        train(tmp_path / "parts", env=Gusty, **loop)
    frl.resume(tmp_path / "parts", toy(), Gusty, quiet=True)
    assert results(tmp_path / "parts") == results(tmp_path / "whole")


def test_a_record_without_its_stream_starts_a_new_episode():
    def retraced(records):
        with frl.envs.Environments(Gusty, [0]) as envs:
            envs.reset()
            return envs.retrace(records, 7)[1].item(), envs.records()

    with frl.envs.Environments(Gusty, [0]) as envs:
        envs.reset()
        for _ in range(7):
            envs.step(np.zeros((1, 1, 1), np.float32))
        records = json.loads(json.dumps(envs.records()))
    assert retraced(records) == (False, records)
    del records[0][0]["stream"]
    is_lost, anew = retraced(records)
    assert is_lost and retraced(anew) == (False, anew)


def test_a_simulator_of_tensors_is_not_seeded_again_by_another():
    class Dice:
        device = "cpu"

        def __init__(self, seeds):
            pass

        def reset(self, seed):
            torch.manual_seed(seed)
            return torch.zeros(1, 3), {}

        def step(self, action):
            return torch.rand(1, 3), torch.zeros(1), torch.zeros(1), {}

    env, action = frl.envs.Batched(Dice, Noise.observation_space, Noise.action_space), np.zeros((1, 1, 1))
    with frl.envs.Environments(env, [0]) as envs, frl.envs.Environments(env, [0], evaluation=True) as others:
        envs.reset()
        seen = [(others.reset(), envs.step(action))[1].obs[0][0] for _ in range(2)]
    generator = torch.Generator().manual_seed(0)
    np.testing.assert_array_equal(seen, [torch.rand(1, 3, generator=generator).numpy() for _ in range(2)])


def test_a_game_of_players_has_a_stream_too():
    class Pair:
        possible_agents = agents = ("left", "right")

        def observation_space(self, name):
            return Noise.observation_space

        def action_space(self, name):
            return Noise.action_space

        def reset(self, seed=None, options=None):
            return {name: draws() for name in self.agents}, {}

    def first(seeds):
        with frl.envs.Environments(Pair, seeds) as envs:
            return envs.as_tree(envs.reset(), torch.device("cpu"))["observation"]

    Pair.close = lambda self: None
    assert torch.equal(first([0, 1])[1], first([1])[0]) and not torch.equal(*first([0, 1]))
