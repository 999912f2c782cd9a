import dataclasses

import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from functional_rl import testing
from functional_rl.envs.pure import ENVS
from functional_rl.envs.pure.environment import with_frames
from functional_rl.transforms.jit import jit_is_disabled
from tests.pure.toys import SLIDE

SETTINGS = {"speed": torch.tensor(0.5)}


def play(env, actions):
    episode, found = env.begin(frl.key(0), SETTINGS), []
    for index, action in enumerate(actions):
        episode, outcome = env.advance(episode, torch.tensor([action]), frl.key(index), SETTINGS)
        found.append((episode, outcome))
    return frl.tree.stack(found)


def test_a_time_limit_is_no_termination_and_the_last_observation_is_kept():
    episodes, outcomes = play(SLIDE, [-0.25] * 5)
    assert outcomes.truncated.tolist() == [False, False, False, True, False] and not outcomes.terminated.any()
    assert outcomes.next_obs[:, 1].tolist() == [1, 2, 3, 4, 1]
    assert episodes.obs[:, 1].tolist() == episodes.steps.tolist() == [1, 2, 3, 0, 1]


def test_a_termination_resets_too():
    episodes, outcomes = play(SLIDE, [4.0])
    assert outcomes.terminated and not outcomes.truncated
    assert outcomes.next_obs[0, 0] > 2 and episodes.obs[0, 0] < 1


def test_stacked_frames_start_with_the_first_one_repeated():
    episodes, outcomes = play(with_frames(SLIDE, 3), [-0.25] * 4)
    assert outcomes.next_obs[:, :, 1].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert episodes.obs[-1, :, 1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", ENVS)
def test_each_built_in_environment_keeps_the_laws(name):
    testing.assert_environment_laws(ENVS[name](), steps=6)


def changed(change):
    return dataclasses.replace(SLIDE, step=lambda *args: change(*SLIDE.step(*args)))


BROKEN = {
    "global generator": changed(lambda state, obs, reward, end: (state, obs, torch.rand(()), end)),
    "torch.where, not if": changed(lambda state, obs, reward, end: (state, obs, 1.0 if end else 0.0, end)),
    "reward is not finite": changed(lambda state, obs, reward, end: (state, obs, 1 / (obs[1] - 3), end)),
    r"reward must have shape \[\]": changed(lambda state, obs, reward, end: (state, obs, obs, end)),
    r"must return \(state, obs, reward, terminated\)": changed(lambda *parts: (*parts, False)),
    "must return a state": changed(lambda state, *rest: (state.double(), *rest)),
    "outside": dataclasses.replace(SLIDE, observation_space=Box(-2, 2, (2,))),
    "wind has no effect": dataclasses.replace(SLIDE, settings={**SLIDE.settings, "wind": frl.Setting(1.0)}),
}


def test_the_laws_compare_every_compiled_step_with_eager():
    def step(state, action, key, settings):
        state, obs, reward, end = SLIDE.step(state, action, key, settings)
        # It stands for a fault of the compiler's that the first step does not show.
        return state, obs, reward + (obs[1] == 3) * (not jit_is_disabled()), end

    with pytest.raises(AssertionError, match=r"differs from eager \(expected\) at step 3"):
        testing.assert_environment_laws(dataclasses.replace(SLIDE, step=step), steps=6)


@pytest.mark.parametrize("message", BROKEN)
def test_the_laws_catch_a_broken_environment(message):
    testing.assert_environment_laws(SLIDE, steps=6)
    with pytest.raises(AssertionError, match=message):
        testing.assert_environment_laws(BROKEN[message], steps=6)
