import multiprocessing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Text

import functional_rl as frl
from functional_rl.envs import Environments


def test_no_two_streams_share_a_seed(counter):
    def vector():
        return gym.vector.SyncVectorEnv([counter] * 8)

    for source in (counter, vector):
        draws = []
        for evaluation in (False, True):
            with Environments(source, [0, 1], num_envs=8, evaluation=evaluation) as envs:
                draws.append(envs.reset()[0][..., 1])
        assert len(np.unique(draws)) == 32


def test_a_stream_depends_on_its_seed_and_not_its_position(open_envs, counter):
    both = open_envs(counter, seeds=[4, 9])
    with Environments(counter, [9], num_envs=2) as alone:
        assert np.array_equal(both.reset()[0][1], alone.reset()[0][0])


def test_a_native_vector_environment_sets_the_shape():
    with Environments(lambda: gym.make_vec("CartPole-v1", 3), [0, 1]) as envs:
        envs.reset()
        outcomes = [envs.step(np.ones((2, 3), np.int64)) for _ in range(15)]
    assert envs.shape == (2, 3)
    assert sum(x.terminated.sum() for x in outcomes) == sum((~x.valid).sum() for x in outcomes) == 6


def test_closing_stops_the_workers(counter):
    before = set(multiprocessing.active_children())
    with Environments(counter, [0, 1], num_envs=2, workers=True):
        assert len(set(multiprocessing.active_children()) - before) == 4
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(
    ("source", "seeds", "options", "message"),
    [
        ("Nowhere-v0", [0], {}, "Nowhere"),
        ("no_such_module:Env-v0", [0], {}, "no_such_module"),
        (lambda: 3, [0], {}, "function that makes a new environment"),
        ("CartPole-v1", [], {}, "number of seeds"),
        ("CartPole-v1", [-1], {}, "seed must be"),
        ("CartPole-v1", [0], {"num_envs": 0}, "num_envs"),
    ],
)
def test_bad_arguments_are_named(source, seeds, options, message):
    with pytest.raises(frl.InputError, match=message):
        Environments(source, seeds, **options)


def test_a_shared_environment_is_refused_and_closed(counter):
    env = counter()
    with pytest.raises(frl.InputError, match="same environment twice"):
        Environments(lambda: env, [0, 1])
    assert env.closed


def test_an_unsupported_space_is_named(counter):
    counter = type("Bits", (counter,), {"observation_space": Text(2)})
    with pytest.raises(frl.InputError, match="Text"):
        Environments(counter, [0])


def test_an_observation_of_the_wrong_shape_is_not_broadcast(counter):
    counter = type("Wide", (counter,), {"observation_space": Box(0, 1, (2, 2))})
    with Environments(counter, [0]) as envs, pytest.raises(frl.InputError, match=r"shape \(2,\).*\(2, 2\)"):
        envs.reset()


def test_an_observation_of_the_wrong_structure_is_named(counter):
    counter = type("Nested", (counter,), {"observation_space": gym.spaces.Dict(a=Box(0, 1, (2,)))})
    with Environments(counter, [0]) as envs, pytest.raises(frl.InputError, match="structure"):
        envs.reset()


def test_actions_of_the_wrong_shape_are_refused(counter):
    with Environments(counter, [0, 1]) as envs, pytest.raises(frl.InputError, match=r"\[2, 1, 1\]"):
        envs.reset()
        envs.step(np.zeros((2, 1, 3), np.float32))


def test_fractions_are_not_truncated_into_a_space_of_bytes():
    def rescaled():
        space = Box(0, 255, (3,), np.uint8)
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), abs, space)

    with Environments(rescaled, [0]) as envs, pytest.raises(frl.InputError, match="uint8 cannot hold"):
        envs.reset()
