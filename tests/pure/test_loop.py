import pytest
import torch

import functional_rl as frl
from functional_rl import testing
from functional_rl.run.members import root_keys
from tests.pure.toys import NAME, SLIDE
from tests.run.toys import toy, train

KEYS = frl.split(frl.key(0), 2)
SPACES = SLIDE.observation_space, SLIDE.action_space


def td3_loop(**options):
    return frl.pure.Loop(frl.agents.td3(*SPACES, hidden=(8,)), SLIDE, batch_size=4, **options)


def test_the_replay_holds_the_steps_that_were_taken():
    loop = frl.pure.Loop(toy(), SLIDE, replay_size=12)
    rows = loop.warm_up(loop.init(KEYS, speed=[0.25, 0.5]), 12).data.rows
    moved = rows.next_obs[..., 0] - rows.obs[..., 0] - torch.tensor([[0.25], [0.5]]) * rows.action[..., 0]
    assert set((32 * moved).round(decimals=3).flatten().tolist()) == {0, 1, 2, 3}
    assert torch.equal(rows.reward, -rows.next_obs[..., 0].abs())
    assert torch.equal(rows.terminated, rows.reward < -1) and rows.terminated.any()
    assert torch.equal(rows.truncated, rows.next_obs[..., 1] == 4) and rows.truncated.any()
    goes_on = ~(rows.terminated | rows.truncated)[:, :-1]
    assert torch.equal(rows.obs[:, 1:][goes_on], rows.next_obs[:, :-1][goes_on])
    assert not rows.obs[:, 1:, 1][~goes_on].any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("replay", {}),
        ("replay", {"batch_size": 3, "num_envs": 2, "n_step": 3, "utd": 0.25, "replay_size": 10}),
        ("rollouts", {"rollout_steps": 4, "num_envs": 2}),
    ],
)
def test_the_loop_is_the_run_that_train_makes(tmp_path, kind, options):
    expected = train(tmp_path, toy(kind), NAME, settings={"speed": 0.25}, **options).state
    loop = frl.pure.Loop(toy(kind), SLIDE, **options)
    carry = loop.init(root_keys(frl.load_run(tmp_path, toy(kind)).members, "cpu"), speed=0.25)
    carry = loop.train(carry, 24) if kind == "rollouts" else loop.train(loop.warm_up(carry, 4), 20)
    assert expected.step.all()
    testing.assert_trees_equal(carry.state, expected)


def test_a_default_of_the_agent_that_the_loop_lacks_is_named():
    env = frl.pure.cartpole()
    agent = frl.agents.pqn(env.observation_space, env.action_space)
    with pytest.raises(frl.InputError, match="anneal_lr=False"):
        frl.pure.Loop(agent, env)
    loop = frl.pure.Loop(agent, env, anneal_lr=False)
    assert loop.init(KEYS).data.reward.shape == (2, 128, 4)


def test_it_is_pure_and_each_member_is_the_run_it_would_be_alone():
    loop = td3_loop(replay_size=8)
    carry = loop.warm_up(loop.init(KEYS), 4)
    testing.assert_pure(lambda carry: loop.train(carry, 2), carry)
    alone = loop.train(loop.warm_up(loop.init(KEYS[1:]), 4), 2)
    testing.assert_trees_close(frl.tree.take(loop.train(carry, 2), slice(1, 2)), alone)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_compiled_loop_equals_its_steps_one_by_one(use_threads, threads):
    use_threads(threads)
    loop = frl.pure.Loop(toy(), SLIDE, batch_size=3, replay_size=8)
    expected = carry = loop.warm_up(loop.init(KEYS), 4)
    for _ in range(12):
        expected = loop.train(expected, 1)
    step = frl.jit(lambda carry: loop.train(carry, 6), donate=True)
    carry = step(frl.tree.map(torch.clone, carry))
    memory = carry.data.rows.obs.data_ptr()
    carry = step(carry)
    testing.assert_trees_close(carry, expected)
    assert carry.data.rows.obs.data_ptr() == memory


def test_evaluation_sums_one_episode_for_each_column():
    loop = frl.pure.Loop(toy(), frl.pure.Env(*list(vars(SLIDE).values())[:4], 3, SLIDE.settings))
    constant = frl.pure.Env(
        SLIDE.reset, lambda state, *_: (state + 1, state, 2.0, state[1] == 1), *SPACES, 9, SLIDE.settings
    )
    carry = loop.init(KEYS)
    assert frl.pure.Loop(toy(), constant).evaluate(carry, KEYS, 3).tolist() == [[4, 4, 4]] * 2
    returns = loop.evaluate(carry, KEYS, 5)
    assert torch.equal(returns[:, :2], loop.evaluate(carry, KEYS, 2)) and len(returns.unique()) > 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td3_loop().train(None, 3), "multiple of 2"),
        (lambda: td3_loop().init(KEYS, sped=1.0), "speed"),
        (lambda: td3_loop().init(KEYS, speed=[1.0, 2.0, 3.0]), "speed"),
        (lambda: td3_loop(utd=0), "utd"),
        (lambda: frl.pure.Loop(toy(), "Pendulum-v1"), "needs a pure environment"),
        (lambda: frl.pure.Loop(toy("dataset"), SLIDE), "learns online"),
        (lambda: frl.pure.Loop(toy("rollouts"), SLIDE).warm_up(None, 1), "no warm-up"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()
