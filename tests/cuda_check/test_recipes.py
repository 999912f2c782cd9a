"""A short run of every recipe, so that each graph that a run compiles is checked."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from functional_rl._compiler import cuda
from tests.agents.test_conformance import CASES
from tests.pure.toys import SLIDE
from tests.run.toys import toy

ACTIONS = {"box": Box(-1, 2, (2,)), "discrete": Discrete(3)}
SHORT = {"seeds": 2, "eval_episodes": 1, "checkpoint_every": 0, "quiet": True}


class Drift(gymnasium.Env):
    observation_space = Box(-9, 9, (3,))

    def __init__(self, kind):
        self.action_space = ACTIONS[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.normal(size=3).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        obs = self.np_random.normal(size=3).astype(np.float32)
        return obs, float(obs[0] + np.sum(action)), self.steps == 5, False, {}


def train(name, kind, out, env=None, **more):
    # SGD, because Adam would blow a rounding error in a tiny gradient up to a whole step.
    static = {"optimizer": frl.optim.sgd(momentum=0.5)} if name not in ("td3", "ppo") else {}
    static |= {"epochs": 2, "batch_size": 4} if name == "ppo" else {}
    spaces = (env.observation_space, env.action_space) if env else (Drift.observation_space, ACTIONS[kind])
    agent = frl.agents.RECIPES[name](*spaces, hidden=(8, 8), **static)
    if agent.learns_from == "rollouts":
        options = {"steps": 16, "rollout_steps": 8}
    elif agent.learns_from == "dataset":
        shapes = {"observations": (3,), "next_observations": (3,), "actions": (2,), "rewards": ()}
        rows = {column: np.random.default_rng(0).uniform(-1, 1, (20, *x)) for column, x in shapes.items()}
        dataset = frl.data.load_dataset({**rows, "terminals": np.arange(20) % 5 == 4})
        options = {"steps": 2 * agent.updates_per_call, "batch_size": 4, "dataset": dataset}
    else:
        options = {"steps": 10, "warmup": 7, "batch_size": 4, "utd": agent.updates_per_call}
    frl.train(agent, env or (lambda: Drift(kind)), out=out, **SHORT, **options, **more)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_recipe(gpu_beside_every_jit, tmp_path, name, kind):
    train(name, kind, tmp_path)
    # The update, acting or sampling, and evaluation.
    assert len(set(gpu_beside_every_jit.compared)) >= 3


def test_priorities_several_steps_and_running_statistics(gpu_beside_every_jit, tmp_path):
    train("dqn", "discrete", tmp_path, prioritized=True, n_step=3, normalize_observations=True)
    # Choosing, storing, learning and evaluation.
    assert len(set(gpu_beside_every_jit.compared)) == 4


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("td3", "Pendulum-v1"),
        ("ppo", "CartPole-v1"),
        ("reinforce", "Acrobot-v1"),
        ("reinforce", "MountainCar-v0"),
        ("reinforce", "MountainCarContinuous-v0"),
        ("dqn", "Courier-v0"),
    ],
)
def test_the_compiled_loop(gpu_beside_every_jit, tmp_path, name, env):
    train(name, None, tmp_path, frl.pure.ENVS[f"frl/{env}"](), env_kwargs={"max_episode_steps": 3})
    # A whole step, learning and evaluation.
    assert len(set(gpu_beside_every_jit.compared)) == 3


def test_the_loop_as_a_pure_function(gpu):
    loop = frl.pure.Loop(toy(), SLIDE, batch_size=2, replay_size=4)
    gpu.assert_equals_the_cpu(lambda carry: loop.train(carry, 6), loop.init(frl.split(frl.key(0), 2)))


def test_a_scan_and_its_gradient(gpu):
    def loss(weight, xs):
        return frl.scan(lambda h, x: ((h @ weight + x).tanh(), h.sum()), xs[0], xs)[1].square().sum()

    gpu.assert_equals_the_cpu(
        torch.func.grad(loss), torch.eye(3).flip(0) / 2, torch.arange(12.0).view(4, 3).cos()
    )


def test_the_check_catches_an_index_out_of_range(gpu):
    take = gpu.jit(lambda table, rows: table.index_select(0, rows) + 1)
    assert take(torch.arange(4.0), torch.tensor([3, 0])).tolist() == [4, 1]
    with pytest.raises(Exception, match="index out of bounds"):
        take(torch.arange(4.0), torch.tensor([4, 0]))


def test_the_check_catches_a_sum_whose_order_is_chosen_by_timing(gpu, monkeypatch):
    def sums(x):
        return x.sum(1)

    x = torch.ones(2048, 33)
    gpu.assert_equals_the_cpu(sums, x)
    monkeypatch.setattr(cuda, "OPTIONS", {})
    with pytest.raises(AssertionError, match="by timing"):
        gpu.jit(sums)(x)
