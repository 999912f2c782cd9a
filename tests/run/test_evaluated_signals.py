"""An evaluation sums the agent's signals over each episode. One of the toll road costs 0.5 + 1 + 1.5."""

import contextlib
import dataclasses
import functools
import types

import pytest
import torch
from gymnasium.vector import AutoresetMode

import functional_rl as frl
from functional_rl.run.players import player
from tests.envs.test_signals import SPACES, Toll, pure_toll, tensors, vector


def played(env, episodes=13, info_keys=()):
    """Member 0 always takes the action 0, member 1 takes 0.5, and member 2 has diverged."""
    agent = dataclasses.replace(frl.agents.ddpg(*SPACES, hidden=(2,)), signals=("cost", "absent"))
    many = types.SimpleNamespace(
        act=lambda state, obs: state[:, None, None] + 0 * obs, init_memory=None, action_mask=None
    )
    plan = types.SimpleNamespace(
        agent=agent,
        env=None,
        eval_env=env,
        members=[types.SimpleNamespace(number=i) for i in range(3)],
        options=types.SimpleNamespace(
            info_keys=info_keys, score_wrapped=False, eval_max_steps=9, device="cpu"
        ),
        compile_cache_key=None,
        compile_cache_key_with=lambda env: None,
    )
    with contextlib.ExitStack() as stack:
        playing = player(plan, many, stack, [0, 1, 2], episodes)
        playing.compile(torch.tensor([0, 0.5, torch.nan]))
        return playing.play(lambda steps, finished: None)


@pytest.mark.filterwarnings("ignore:in an evaluation")
@pytest.mark.parametrize(
    "env",
    [Toll, *(functools.partial(vector, mode) for mode in AutoresetMode), tensors(), pure_toll()],
    ids=["plain", *(mode.value for mode in AutoresetMode), "tensors", "pure"],
)
def test_each_member_gets_its_mean_sum_and_an_absent_signal_no_column(env):
    infos = played(env).infos
    assert list(infos) == ["cost"] and infos["cost"] == pytest.approx([3, 4.5, torch.nan], nan_ok=True)


def test_a_signal_that_only_some_steps_give_is_refused():
    with pytest.raises(frl.InputError, match="'cost' is missing at some steps"):
        played(functools.partial(Toll, {}))


def test_a_signal_is_not_also_an_info_key():
    with pytest.raises(frl.InputError, match="leave it out of info_keys"):
        played(Toll, info_keys=["cost"])
