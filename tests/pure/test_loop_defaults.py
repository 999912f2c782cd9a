"""A `Loop` follows the defaults that `train` would, or says that it cannot."""

import pytest
import torch

import functional_rl as frl
from functional_rl import agents, testing
from functional_rl.pure import Loop, loop_options
from functional_rl.run.members import root_keys
from functional_rl.run.options import OPTIONS

CARTPOLE, KEYS = frl.pure.cartpole(), frl.split(frl.key(0), 1)
SPACES = CARTPOLE.observation_space, CARTPOLE.action_space


def dqn(**run):
    return agents.with_defaults(agents.dqn(*SPACES, hidden=(4,)), run=run)


def test_its_defaults_are_those_of_train():
    own = {**loop_options._DEFAULTS, **loop_options._ONLY_IN_TRAIN}
    assert {name: x for name, x in own.items() if x != OPTIONS[name].default} == {"steps": None}


def test_it_anneals_and_standardises_as_train_does(tmp_path):
    run = {"normalize_observations": True, "rollout_steps": 2, "num_envs": 2}
    agent = agents.with_defaults(agents.pqn(*SPACES, hidden=(4,), epochs=1), run=run)
    brief = {"jit": False, "quiet": True, "eval_episodes": 1}
    expected = frl.train(agent, CARTPOLE, steps=8, out=tmp_path, **brief).state
    loop = Loop(agent, CARTPOLE, steps=8)
    carry = loop.train(loop.init(root_keys(frl.load_run(tmp_path, agent, CARTPOLE).members, "cpu")), 8)
    testing.assert_trees_close(carry.state, expected)
    assert carry.state.settings["lr"].item() == pytest.approx(2.5e-4 / 2)
    with pytest.raises(frl.InputError, match="rate to 0 at step 8"):
        loop.train(carry, 4)
    # Under a transform the step cannot be read, and the rate stays at 0.
    twice = torch.func.vmap(lambda _: loop.train(loop.train(carry, 4), 4).state.settings["lr"])(KEYS)
    assert twice.item() == 0


@pytest.mark.parametrize(
    ("name", "on", "off"), [("prioritized", True, False), ("frame_stack", 4, 1), ("dataset_share", 0.5, 0.0)]
)
def test_a_default_that_it_cannot_follow_is_refused_with_a_way_on(name, on, off):
    with pytest.raises(frl.InputError, match=f"with_defaults.agent, run=.'{name}': {off}"):
        Loop(dqn(**{name: on}), CARTPOLE)
    Loop(agents.with_defaults(dqn(**{name: on}), run={name: off}), CARTPOLE)


def test_an_option_without_effect_and_a_replay_that_cannot_fit_are_refused():
    with pytest.raises(frl.InputError, match="batch_size does not apply"):
        Loop(agents.ppo(*SPACES), CARTPOLE, batch_size=8)
    with pytest.raises(frl.InputError, match="lower replay_size"):
        Loop(dqn(), CARTPOLE, replay_size=10**13).init(KEYS)


def test_the_warm_up_is_the_agents_unless_it_is_given():
    loop = Loop(dqn(warmup=5, num_envs=2, replay_size=10), CARTPOLE)
    assert loop.warm_up(loop.init(KEYS)).data.added.tolist() == [6]


def test_a_reward_beyond_the_default_atoms_is_refused():
    def step(state, action, key, settings):
        state, obs, reward, terminated = CARTPOLE.step(state, action, key, settings)
        return state, obs, 500 * reward, terminated

    env = frl.pure.Env(CARTPOLE.reset, step, *SPACES, 9, CARTPOLE.settings)
    loop = Loop(agents.c51(*SPACES, hidden=(4,)), env)
    with pytest.raises(frl.InputError, match="a reward of 500"):
        loop.warm_up(loop.init(KEYS), 1)
