"""What a simulator gives, or fails to give, at the end of an episode: its last observation and its info."""

import dataclasses
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import functional_rl as frl
from tests.run.toys import rows, stopped, toy, train

SPACES = Box(0, 9, (1,)), Box(-1, 1, (1,))


class Clock:
    """It counts 0, 1, 2 and pays 1, 2, 3. At the time limit it resets, and the observation 3 is lost."""

    device = "cpu"

    def __init__(self, seeds, limit=3, info=lambda cut: {}):
        self.num_envs, self.limit, self.info = len(seeds), limit, info

    def reset(self, seed=None):
        self.time = torch.zeros(self.num_envs, 1)
        return self.time, {}

    def step(self, action):
        reward = self.time[:, 0] + 1
        cut = reward == self.limit
        self.time = torch.where(cut[:, None], 0.0, self.time + 1)
        return self.time, reward, torch.zeros_like(cut), cut, self.info(cut)


class ArrayClock(Clock):
    device, autoreset_mode = None, AutoresetMode.SAME_STEP
    unwrapped = property(lambda self: self)

    def reset(self, seed=None):
        return super().reset()[0].numpy(), {}

    def step(self, action):
        *tensors, info = super().step(action)
        return *(x.numpy() for x in tensors), info

    def close(self):
        pass


def withheld(cut):
    return {"final_obs": torch.full((len(cut), 1), 7.0), "_final_obs": torch.zeros_like(cut)}


CLOCKS = {
    name: frl.envs.Batched(functools.partial(kind, **options), *SPACES)
    for name, (kind, options) in {
        "tensors": (Clock, {}),
        "arrays": (ArrayClock, {}),
        "tensors, withheld": (Clock, {"info": withheld}),
        "arrays, withheld": (ArrayClock, {"info": withheld}),
    }.items()
}


def spied(agent, keep):
    """Its state's extras hold `keep(batch)` of the latest update."""
    blank = torch.zeros(64)

    def train_step(state, batch):
        kept = keep(batch).flatten().float()
        return agent.train_step(state, batch)._replace(extras={"kept": torch.cat([kept, blank[len(kept) :]])})

    def init(key, **settings):
        return agent.init(key, **settings)._replace(extras={"kept": blank})

    return dataclasses.replace(agent, init=init, train_step=train_step)


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}, {"prioritized": True}])
@pytest.mark.parametrize("name", CLOCKS)
def test_the_step_is_not_stored_but_its_reward_is_scored(tmp_path, name, loop):
    result = train(tmp_path, env=CLOCKS[name], steps=6, seeds=1, save_replay=True, **loop)
    steps = frl.data.load_dataset(tmp_path / "replay-0-step-6.npz").transitions
    assert steps.obs[:, 0].tolist() == (steps.next_obs[:, 0] - 1).tolist() == [0, 1, 0, 1]
    assert steps.truncated.tolist() == [False, True] * 2
    [row] = rows(tmp_path / "metrics.csv")
    assert (row["episode_return"], row["episode_length"]) == ("6", "3") and result.returns.tolist() == [6]


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}])
def test_several_steps_stop_short_of_it(tmp_path, loop):
    agent = spied(toy(), lambda x: torch.stack([x.obs[..., 0], x.steps, x.next_obs[..., 0]], -1))
    options = {"steps": 9, "seeds": 1, "n_step": 3, "batch_size": 21, "warmup": 7}
    kept = train(tmp_path, agent, CLOCKS["tensors"], **options, **loop).state.extras["kept"]
    assert {*map(tuple, kept[0, :63].view(-1, 3).tolist())} == {(0, 2, 2), (1, 1, 2)}


@pytest.mark.parametrize(("name", "jit"), [("tensors", True), ("arrays", False)])
def test_a_rollout_is_cut_before_it(tmp_path, name, jit):
    agent = spied(toy("rollouts"), lambda x: torch.stack([x.valid, x.truncated]))
    result = train(tmp_path, agent, CLOCKS[name], steps=10, rollout_steps=5, seeds=1, jit=jit)
    # The second rollout starts from the observations 2, 0, 1, 2, 0.
    assert result.state.extras["kept"][0, :10].view(2, 5).tolist() == [[0, 1, 1, 0, 1], [1, 0, 1, 1, 0]]


def test_no_advantage_of_a_collectors_rollout_depends_on_it():
    many = frl.population(frl.agents.ppo(*SPACES, hidden=(4,), epochs=1))
    keys = frl.split(frl.key(0), 1)
    state = many.init(keys)
    with frl.disable_jit(), frl.envs.Environments(CLOCKS["tensors"], [0]) as envs:
        collector = frl.envs.Collector(many, envs, keys)
        steps, valid = zip(*(collector.step(state) for _ in range(4)), strict=True)
    assert np.ravel(valid).tolist() == [True, True, False, True] and collector.episodes == [[(6, 3)]]
    stacked = frl.tree.map(lambda *x: torch.stack(x, 1), *steps)
    rollout = frl.Rollout(*stacked[:6], stacked.extras, torch.from_numpy(np.stack(valid, 1)))
    other = rollout._replace(reward=torch.where(rollout.valid, rollout.reward, -100.0))
    frl.testing.assert_trees_equal(many.train_step(state, rollout), many.train_step(state, other))


@pytest.mark.parametrize("kind", ["replay", "rollouts"])
def test_a_simulator_that_leaves_nothing_to_learn_from_is_refused(tmp_path, kind):
    def env(**options):
        return frl.envs.Batched(functools.partial(Clock, limit=1, **options), *SPACES)

    with pytest.raises(frl.InputError, match=r"nothing to learn from.*final_obs"):
        train(tmp_path / "lost", toy(kind), env(), steps=6)
    given = env(info=lambda cut: {"final_obs": torch.ones(len(cut), 1)})
    assert train(tmp_path / "given", toy(kind), given, steps=6).state.step.all()


class Errand(gym.Env):
    """Two steps. If it does so only `once`, no episode but the first reports anything."""

    observation_space, action_space = SPACES

    def __init__(self, once=False, success=True):
        self.once, self.success = once, success

    def reset(self, *, seed=None, options=None):
        self.steps, self.is_first = 0, seed is not None
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 2
        is_reported = ended and (self.is_first or not self.once)
        info = {"is_success": self.success, "coins": 4} if is_reported else {}
        return np.ones(1, np.float32), 0.0, False, ended, info


def logged(out, *names):
    return [[rows(out / file)[-1][name] for name in names] for file in ("metrics.csv", "eval.csv")]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_list_of_infos_is_read(tmp_path, mode):
    def env():
        errands = [Errand, functools.partial(Errand, success=False)]
        return gym.wrappers.vector.DictInfoToList(SyncVectorEnv(errands, autoreset_mode=mode))

    train(tmp_path, env=env, steps=12, seeds=1, eval_episodes=2, info_keys=["coins"])
    assert logged(tmp_path, "is_success", "coins") == [["0.5", "4"]] * 2


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}])
@pytest.mark.parametrize("kind", [Clock, ArrayClock])
@pytest.mark.parametrize("where", [lambda info: info, lambda info: {"final_info": info}])
def test_a_simulators_columns_of_info_are_read(tmp_path, where, kind, loop):
    def info(cut):
        return where(
            {"is_success": torch.arange(len(cut)) % 2 == 0, "coins": torch.full_like(cut, 4, dtype=int)}
        )

    env = frl.envs.Batched(functools.partial(kind, info=info), *SPACES)
    train(tmp_path, env=env, steps=6, seeds=1, num_envs=2, eval_episodes=2, info_keys=["coins"], **loop)
    assert logged(tmp_path, "is_success", "coins") == [["0.5", "4"]] * 2


def test_a_success_that_is_no_number_is_not_logged_as_a_failure(tmp_path):
    train(tmp_path, env=functools.partial(Errand, success=[True, True]), steps=6, seeds=1)
    assert logged(tmp_path, "is_success") == [[""]] * 2


@pytest.mark.parametrize("loop", [{}, {"overlap": 1}])
def test_a_success_from_before_a_stop_is_logged_after_it(tmp_path, loop):
    env = functools.partial(Errand, once=True)
    with stopped(4):
        train(tmp_path, env=env, steps=12, seeds=1, **loop)
    frl.resume(tmp_path, toy(), env, quiet=True)
    assert [x["is_success"] for x in rows(tmp_path / "metrics.csv")] == ["0.3333333", "0"]
