"""`debug=True` stops at the first value that is not finite, and says where it came from."""

import dataclasses
import functools
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary

import functional_rl as frl
from functional_rl import cli
from functional_rl._non_finite.watching import NonFiniteError, finding_non_finite
from functional_rl.samples import sample_batch
from tests.agents.test_conformance import ACTIONS, CASES, LAW_OPTIONS, OBSERVATIONS

BOX = Box(-1, 1, (1,))
SIZES = {"steps": 6, "warmup": 3, "batch_size": 4, "eval_episodes": 1, "quiet": True, "debug": True}
td3 = functools.partial(frl.agents.td3, BOX, BOX, hidden=(4,))


def line_of(fn, text):
    source, first = inspect.getsourcelines(fn)
    return f"at {__file__}:{first + next(i for i, line in enumerate(source) if text in line)}"


def update(agent, spoil=lambda batch: batch, **settings):
    many = frl.population(agent, sequential=True)
    state = many.init(frl.split(frl.key(0), 2), **settings)
    zeros = torch.zeros(2, 2, 3)
    batch = frl.Transition(zeros[..., None], zeros[..., None], zeros + 1, zeros > 0, zeros[..., None])
    with finding_non_finite([7, 9]):
        return many.train_step(state, spoil(batch))


def failure(run, *args, **kwargs):
    with pytest.raises(NonFiniteError) as error:
        run(*args, **kwargs)
    return str(error.value)


def logarithmic(prediction, target):
    harmless = torch.where(target > 1e9, (-1 - target.abs()).log(), 0.0)
    error = (prediction - target).square() + harmless
    return error + (target - 1e6).sqrt()


def test_the_operator_is_the_one_whose_nan_is_kept():
    assert failure(update, td3(critic_loss=logarithmic)) == (
        "the phase critic_update of member 7 gave NaN in metrics/critic_loss: aten.sqrt made NaN from finite "
        f"inputs, {line_of(logarithmic, 'sqrt')}"
    )


def test_a_fault_of_the_backward_pass_names_the_forward_line():
    def steep(prediction, target):
        zero = prediction - prediction.detach()
        root = zero.sqrt()
        return root + 1

    message = failure(update, td3(critic_loss=steep))
    assert "aten.div, in the backward pass (SqrtBackward0), made an infinity from finite inputs" in message
    assert message.endswith(line_of(steep, "sqrt"))


def test_a_users_phase_is_named_with_the_member_that_fails():
    @frl.declare(metrics=["growth"], rate=frl.Setting(1.0))
    def grow(state, batch, key):
        growth = state.settings["rate"].exp()
        return state._replace(metrics={**state.metrics, "growth": growth - growth})

    assert failure(update, td3(extra_phases=[grow]), rate=[1.0, 100.0]) == (
        "the phase grow of member 9 gave NaN in metrics/growth: aten.exp made an infinity from finite "
        f"inputs, {line_of(grow, 'exp')}"
    )


def test_a_fault_in_library_code_says_so():
    message = failure(update, td3(), lambda batch: batch._replace(reward=batch.reward * 1e30))
    assert message.endswith("made an infinity from finite inputs, in code that is all the library's")


def test_a_bad_batch_is_blamed():
    def spoil(batch):
        batch.reward[1, 1, 2] = torch.nan
        return batch

    message = failure(update, td3(), spoil)
    assert message.startswith("the phase critic_update of member 9")
    assert message.endswith("from the environment or the data set (batch/reward is not finite)")


def test_an_infinity_that_a_part_keeps_on_purpose_is_no_fault():
    @frl.declare(extras={"best": lambda key: torch.full((2,), -torch.inf)})
    def keep_best(state, batch, key):
        best = state.extras["best"].maximum(torch.tensor([1.0, -torch.inf]))
        return state._replace(extras={"best": best})

    assert update(td3(extra_phases=[keep_best])).extras["best"][0].tolist() == [1, -torch.inf]


def test_nothing_is_checked_outside_the_block():
    agent = td3(critic_loss=logarithmic)
    state = agent.init(frl.key(0))
    state = agent.train_step(state, sample_batch(agent, state, BOX, frl.key(0)))
    assert state.metrics["critic_loss"].isnan()


def falling(count, action, key, settings):
    reward = 1 / (settings["floor"] - count)
    return count + 1, action, reward, False


FALLING = frl.pure.Env(
    lambda key, settings: (0, torch.zeros(1)), falling, BOX, BOX, 4, {"floor": frl.Setting(9.0)}
)


def test_a_pure_environments_step_is_named(tmp_path):
    message = failure(frl.train, td3(), FALLING, settings={"floor": [9.0, 2.0]}, out=tmp_path, **SIZES)
    assert message.startswith("the pure environment's step of member 1 gave an infinity in outcome/reward")
    assert message.endswith(f"aten.reciprocal made an infinity from finite inputs, {line_of(falling, '1 /')}")


def test_exploring_is_named(tmp_path):
    def choose(state, policy, carry, key):
        return (policy.mode() - 2).log(), (), carry

    agent = td3(exploration=dataclasses.replace(frl.exploration.gaussian(), choose=choose))
    message = failure(frl.train, agent, FALLING, out=tmp_path, **SIZES)
    assert message.startswith("exploring of member 0 gave NaN in action: aten.log")
    assert message.endswith(line_of(choose, "log"))


class Blinding(gym.Env):
    observation_space = action_space = BOX

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, np.nan if self.steps == 2 else 0, np.float32), 0.0, self.steps == 5, False, {}


@pytest.mark.filterwarnings("ignore")
def test_a_hosts_observation_is_blamed(tmp_path):
    message = failure(frl.train, td3(), Blinding, out=tmp_path, **SIZES)
    assert message.endswith("it came from the environment (obs is not finite)")


def faulty(observation_space, action_space):
    return frl.agents.td3(observation_space, action_space, hidden=(4,), critic_loss=logarithmic)


def test_the_command_fails_with_the_message(tmp_path, capsys):
    words = f"train {__name__}:faulty --env frl/Pendulum-v1 --steps 8 --warmup 2 --batch-size 2 --debug"
    assert cli.main([*words.split(), "--out", str(tmp_path / "run")]) != 0
    assert f"aten.sqrt made NaN from finite inputs, {line_of(logarithmic, 'sqrt')}" in capsys.readouterr().err


def wandering(kind, masked):
    def seen(key):
        obs = frl.random.uniform(key, (5,))
        mask = torch.cat([torch.tensor([True, False]), obs[:2] > 0.5])
        return {"obs": obs, "action_mask": mask.to(torch.int8)} if masked else obs

    def step(state, action, key, settings):
        return state, seen(key), frl.random.uniform(key), False, {"cost": frl.random.uniform(key)}

    space = Dict(obs=OBSERVATIONS, action_mask=MultiBinary(4)) if masked else OBSERVATIONS
    return frl.pure.Env(lambda key, settings: (0, seen(key)), step, space, ACTIONS[kind], 3)


@pytest.fixture
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "kind", "masked"),
    [(*case, x) for case in CASES for x in (False, True)[: 1 + (case[1] != "box")]],
)
@pytest.mark.slow_unless("^(dqn|ppo)-discrete-True")
@pytest.mark.filterwarnings("ignore:no data set")
def test_a_built_in_recipe_raises_no_false_alarm(tmp_path, unwritten_memory_is_nan, name, kind, masked):
    recipe, env = frl.Recipe(name, {"hidden": [8], **LAW_OPTIONS.get(name, {})}), wandering(kind, masked)
    agent = recipe.build(OBSERVATIONS, ACTIONS[kind])
    options = {"steps": 8, "eval_episodes": 1, "quiet": True, "debug": True, "seeds": 2, "out": tmp_path}
    if agent.learns_from == "dataset":
        state = agent.init(frl.key(0))
        with finding_non_finite([0]):
            for seed in range(2):
                state = agent.train_step(state, sample_batch(agent, state, OBSERVATIONS, frl.key(seed)))
        return
    if agent.learns_from == "replay":
        options |= {"warmup": 6, "batch_size": 4, "utd": agent.updates_per_call}
        options |= {"prioritized": True, "n_step": 2} if name in ("dqn", "sac") else {}
    else:
        options |= {"rollout_steps": 4, "num_envs": 1}
    assert (frl.train(recipe, env, action_masks=masked, **options).state.step >= 2).all()
