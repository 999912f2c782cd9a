"""A compiled run on a pure environment is the eager one, whatever spaces the environment declares."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import functional_rl as frl
from functional_rl import testing
from functional_rl.envs.pure import ENVS
from tests.run.toys import rows

KEYS = frl.split(frl.key(0), 2)


def trained(out, name, env, **options):
    """A few steps, an update or two, and one evaluation. Returns the compiled run, once it equals eager."""
    arguments, loop = {"hidden": [4]}, {"warmup": 4, "batch_size": 2, "utd": 1}
    if name == "a2c":
        loop = {"rollout_steps": 3, "num_envs": 1}
    options = {"steps": 6, "log_every": 6, "eval_episodes": 1, "seeds": 2, "quiet": True, **loop, **options}
    eager, compiled = (
        frl.train(frl.Recipe(name, arguments), env, out=out / str(jit), jit=jit, **options)
        for jit in (False, True)
    )
    assert compiled.state.step.all()
    np.testing.assert_allclose(compiled.returns, eager.returns, rtol=1e-3, atol=1e-4)
    testing.assert_trees_close(compiled.state.metrics, eager.state.metrics, rtol=1e-3, atol=1e-4)
    return compiled


@pytest.mark.slow_unless("^(?!.*(DeepSea|Chain|Catch))")
@pytest.mark.parametrize(
    ("env", "options"),
    [*((name, {}) for name in ENVS), ("frl/Courier-v0", {"frame_stack": 4, "seeds": 4})],
    ids=[*ENVS, "stacked frames"],
)
def test_each_built_in_environment_trains_as_it_does_eagerly(tmp_path, env, options):
    name = "ddpg" if isinstance(ENVS[env]().action_space, Box) else "dqn"
    trained(tmp_path, name, env, env_kwargs={"max_episode_steps": 3}, **options)


def test_a_belt_that_is_written_to_and_then_rolled_gives_its_return(tmp_path):
    def reset(key, settings):
        return torch.arange(8.0).view(4, 2), torch.zeros(1)

    def step(belt, action, key, settings):
        # Every action clears row 0, so the rows 3, 2 and 1 pay 13 + 9 + 5.
        belt = belt.index_put((action[None] // 2,), torch.tensor(0.0)).roll(1, 0)
        return belt, torch.zeros(1), belt[0].sum(), torch.tensor(False)

    belt = frl.pure.Env(reset, step, Box(-1, 1, (1,)), Discrete(2), 4)
    assert trained(tmp_path, "dqn", belt).returns.tolist() == [27, 27]
    assert [float(row["episode_return"]) for row in rows(tmp_path / "True" / "metrics.csv")] == [27, 27]


def test_the_manuals_puck_trains(tmp_path):
    def reset(key, settings):
        place = frl.random.uniform(key, (2,), -0.8, 0.8)
        return place, place

    def step(place, action, key, settings):
        gust = settings["wind"] * frl.random.normal(key, (2,))
        place = (place + 0.1 * action + gust).clamp(-1, 1)
        distance = torch.linalg.vector_norm(place)
        return place, place, -distance, distance < 0.05

    puck = frl.pure.Env(reset, step, Box(-1, 1, (2,)), Box(-1, 1, (2,)), 5, {"wind": frl.Setting(0.01)})
    trained(tmp_path, "ddpg", puck)


class Shares(Box):
    def actions(self):
        return Softmax(self)


class Softmax(frl.spaces.BoxActions):
    def to_env(self, unit):
        return (3 * unit).softmax(1)

    def from_env(self, action):
        return (action.log() - action.log().mean(1, keepdim=True)) / 3


def between(observation_space, action_space):
    """It shows random observations, and pays the sum of the action's squares."""

    def reset(key, settings):
        return torch.zeros(()), testing.sample_space(observation_space, key)

    def step(count, action, key, settings):
        return count + 1, reset(key, settings)[1], action.float().square().sum(), False

    return frl.pure.Env(reset, step, observation_space, action_space, 2)


# Each kind of space appears once on each side.
SPACES = {
    "fixed and unbounded entries": (
        Dict(pixels=Box(0, 255, (2, 2), np.uint8), rest=Tuple([Discrete(3, start=1), Box(-1, 1, (), float)])),
        Box(np.array([[-1, 2], [-np.inf, 0]]), np.array([[1, 2], [np.inf, np.inf]]), dtype=float),
    ),
    "one number": (Discrete(3), Box(-1, 1, ())),
    "Discrete": (MultiDiscrete([[2, 3]], start=[[1, -1]]), Discrete(3, start=-1)),
    "MultiDiscrete": (MultiBinary(3), MultiDiscrete([[2, 3]], start=[[1, -1]])),
    "MultiBinary": (Box(0, 9, (2,), np.uint16), MultiBinary([2, 2])),
    "its own": (Box(-1, 1, (2,), np.float16), Shares(0, 1, (3,))),
}


@pytest.mark.parametrize("name", SPACES)
def test_each_kind_of_space_trains_and_keeps_the_laws(tmp_path, name):
    env = between(*SPACES[name])
    testing.assert_environment_laws(env, steps=3)
    trained(tmp_path, "a2c", env)


@pytest.mark.parametrize("name", ["fixed and unbounded entries", "MultiDiscrete", "its own"])
def test_a_loop_trains_and_evaluates_under_jit(name):
    env = between(*SPACES[name])
    loop = frl.pure.Loop(frl.agents.a2c(*SPACES[name], hidden=(4,)), env, rollout_steps=2, num_envs=1)
    run = lambda carry: loop.evaluate(loop.train(carry, 2), KEYS, 2)  # noqa: E731
    carry = loop.init(KEYS)
    testing.assert_trees_close(frl.jit(run)(carry), run(carry), rtol=1e-3, atol=1e-4)


def test_the_mapping_of_a_box_can_be_made_inside_a_trace():
    space = Box(np.float32([-1, 2, 0]), np.float32([1, 2, 4]))
    to_env = frl.jit(lambda unit: frl.spaces.actions_of(space).to_env(unit))
    assert to_env(torch.tensor([[0.5, 0.5]])).tolist() == [[0.5, 2, 3]]
