"""No forbidden action is sent, whatever the weights hold and whichever form the mask has."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import functional_rl as frl
from functional_rl import testing, tree
from functional_rl.envs.host.masks import WithMasks, allowed_action
from tests.run.toys import train

KEY, SPACE = frl.key(0), Box(-9, 9, (1,))
PPO = frl.Recipe("ppo", {"hidden": [2], "epochs": 1})
SHORT = {"action_masks": True, "rollout_steps": 4, "steps": 8, "seeds": 1}
# Each space with a mask, and the only action that it allows.
ONLY = {
    "discrete": (Discrete(4, start=2), [0, 0, 1, 0], 4),
    "multi": (MultiDiscrete([2, 4], start=[5, 0]), [0, 1, 0, 0, 1, 0], [6, 2]),
    "binary": (MultiBinary(2), [0, 1, 1, 0], [1, 0]),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "discrete") for name in ("dqn", "c51", "bootstrapped-dqn", "recurrent-dqn", "discrete-sac")),
        *(("ppo", kind) for kind in ONLY),
    ],
)
def test_a_diverged_agent_takes_the_only_allowed_action(name, kind):
    actions, mask, wanted = ONLY[kind]
    agent = frl.agents.with_action_masks(frl.agents.RECIPES[name](SPACE, actions, hidden=(2,)), SPACE)
    state = agent.init(KEY)
    obs = {"observation": torch.ones(20, 1), "action_mask": torch.tensor(mask).repeat(20, 1)}
    memory = {"memory": agent.init_memory(state, obs)} if agent.init_memory else {}
    for value in (torch.nan, torch.inf, -torch.inf, -3e38):
        # Only the last biases, so that the outputs hold this very value.
        broken = tree.map(
            lambda x, value=value: x + value if len(mask) in x.shape and 2 not in x.shape else x,
            state.variables,
        )
        for key in (None, KEY):
            taken = tree.leaves(agent.act(state._replace(variables=broken), obs, key, **memory))[0]
            assert taken.tolist() == [wanted] * 20


def test_an_exploration_that_ignores_the_mask_is_overruled_only_where_it_breaks_it():
    plain = frl.agents.dqn(SPACE, Discrete(3), hidden=(2,))
    plain = dataclasses.replace(plain, explore=lambda state, carry, obs, key: (torch.tensor([2, 2]), (), ()))
    agent = frl.agents.with_action_masks(plain, SPACE)
    obs = {"observation": torch.ones(2, 1), "action_mask": torch.tensor([[1, 1, 1], [0, 1, 0]])}
    assert frl.jit(agent.act)(agent.init(KEY), obs, KEY).tolist() == [2, 1]


class Dials(gym.Env):
    """At step t it allows only (t, t % 2), and pays 1. It ends after three steps, with an empty mask."""

    action_space = MultiDiscrete([3, 2])

    def __init__(self, source="observation", form=tuple, spoil=lambda mask: mask, spoil_from=0):
        self.source, self.form, self.spoil, self.spoil_from = source, form, spoil, spoil_from
        parts = [Box(-np.inf, np.inf, (n,)) for n in (3, 2)]
        mask = Tuple(parts) if form is tuple else Box(-np.inf, np.inf, (5,))
        self.observation_space = Dict(x=SPACE, action_mask=mask) if source == "observation" else SPACE
        if source == "method":
            self.action_masks = self.mask

    def mask(self):
        parts = [np.float32(np.arange(n) == self.t % n) * (self.t < 3) for n in (3, 2)]
        return self.form([np.float32(self.spoil(x)) if self.t >= self.spoil_from else x for x in parts])

    def observe(self):
        x = np.float32([self.t])
        obs = {"x": x, "action_mask": self.mask()} if self.source == "observation" else x
        return obs, {"action_mask": self.mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        if list(action) != [self.t, self.t % 2]:
            pytest.fail(f"the forbidden action {action}")
        self.t += 1
        obs, info = self.observe()
        return obs, 1.0, self.t == 3, False, info


def vector(**arguments):
    return lambda: gym.vector.SyncVectorEnv([lambda: Dials(**arguments)] * 2)


def pure(spoil=lambda mask: mask, spoil_from=0):
    def observed(t):
        parts = [((torch.arange(n) == t % n) & (t < 3)).float() for n in (3, 2)]
        mask = tuple(torch.where(t >= spoil_from, spoil(x), x) for x in parts)
        return t, {"x": t[None].float(), "action_mask": mask}

    def step(t, action, *_):
        return *observed(t + 1), ((action[0] == t) & (action[1] == t % 2)).float(), t == 2

    spaces = Dials().observation_space, Dials.action_space
    return frl.pure.Env(lambda *_: observed(torch.tensor(0)), step, *spaces, 9)


class OfTensors:
    """A vector environment that resets on the next step, as a simulator of tensors."""

    device, autoreset_mode = "cpu", gym.vector.AutoresetMode.NEXT_STEP

    def __init__(self, seeds):
        self.inner = gym.vector.SyncVectorEnv([Dials] * len(seeds))

    def reset(self, seed):
        return tree.map(torch.as_tensor, self.inner.reset(seed=seed))

    def step(self, action):
        assert all(map(Dials.action_space.contains, action.numpy()))
        return tree.map(torch.as_tensor, self.inner.step(action.numpy()))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Dials, {"frame_stack": 2}),
        (lambda: Dials("info", list), {}),
        (lambda: Dials("method"), {}),
        (vector(), {"eval_episodes": 3, "sequential": True, "steps": 16}),
        (frl.envs.Batched(OfTensors, Dials().observation_space, Dials.action_space), {"eval_episodes": 11}),
        (pure(), {"frame_stack": 2}),
    ],
    ids=["stacked", "info", "method", "vector", "tensors", "pure"],
)
def test_a_tuple_is_a_mask_anywhere_and_may_be_empty_at_the_end(tmp_path, env, options):
    assert train(tmp_path, PPO, env, **SHORT | options).returns.tolist() == [3]


def test_a_tuple_reaches_an_agent_and_its_export():
    space = Dials().observation_space
    agent = frl.agents.with_action_masks(frl.agents.ppo(space, Dials.action_space, hidden=(2,)), space)
    obs = {"x": torch.zeros(2, 1), "action_mask": (torch.eye(3)[1:], torch.eye(2))}
    assert frl.export(agent, agent.init(KEY), space)(obs).tolist() == [[1, 0], [2, 1]]
    agent = frl.agents.with_action_masks(frl.agents.ppo(SPACE, Dials.action_space, hidden=(2,)), SPACE)
    obs["observation"] = obs.pop("x")
    assert agent.act(agent.init(KEY), obs).tolist() == [[1, 0], [2, 1]]


def test_a_tuple_in_the_wrong_order_is_refused(tmp_path):
    with pytest.raises(frl.InputError, match=r"must have \[3, 2\] entries, got \[2, 3\]"):
        train(tmp_path, PPO, lambda: Dials("info", lambda parts: parts[::-1]), **SHORT)


def additive(mask):
    return (mask - 1) * 1e9


@pytest.mark.parametrize(
    "env",
    [
        lambda: Dials("info", np.concatenate, lambda x: np.where(x, 0, -np.inf)),
        lambda: Dials("method", tuple, lambda x: np.where(x, 1, np.nan)),
        lambda: Dials("info", tuple, lambda x: np.where(x, 0, np.inf)),
        lambda: Dials("observation", tuple, lambda x: 2 * x - 1),
        vector(spoil=additive),
        pure(additive),
    ],
)
def test_a_mask_with_a_negative_or_no_number_is_refused_before_the_run(tmp_path, env):
    with pytest.raises(frl.InputError, match="never negative, NaN or infinite"):
        train(tmp_path, PPO, env, **SHORT)
    assert not list(tmp_path.iterdir())


def test_a_negative_entry_is_refused_later_too():
    env = WithMasks(Dials("info", tuple, lambda x: 2 * x - 1, spoil_from=1))
    env.reset(seed=0)
    with pytest.raises(frl.InputError, match="never negative"):
        env.step([0, 0])


def test_the_advice_for_a_mask_of_logits_works(tmp_path):
    result = train(tmp_path, PPO, lambda: Dials("info", spoil=lambda x: additive(x) == 0), **SHORT)
    assert result.returns.tolist() == [3]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("kind", ["vector", "pure"])
@pytest.mark.slow_unless("False|vector")
def test_an_evaluation_stops_at_a_mask_that_allows_nothing_in_mid_episode(tmp_path, kind, jit):
    make = {"vector": vector, "pure": pure}[kind]
    with pytest.raises(frl.InputError, match="allows no action"):
        train(tmp_path, PPO, make(), eval_env=make(spoil=additive, spoil_from=2), jit=jit, **SHORT)


def test_a_compiled_evaluation_gives_filler_rows_an_action_of_the_space():
    space = Dials().observation_space
    agent = frl.agents.with_action_masks(frl.agents.ppo(space, Dials.action_space, hidden=(2,)), space)
    many = frl.population(agent)
    with frl.envs.Environments(frl.envs.Batched(OfTensors, space, Dials.action_space), [0]) as envs:
        returns = frl.envs.evaluate(frl.jit(many.act), many.init(KEY[None]), envs, episodes=2)
    testing.assert_trees_equal(torch.tensor(returns), torch.full((1, 2), 3.0, dtype=torch.float64))


def test_a_random_allowed_action_is_allowed():
    generator = np.random.default_rng(0)
    stacked = WithMasks(gym.wrappers.FrameStackObservation(Dials(), 2))
    for env, rows in ((WithMasks(Dials("info")), 1), (stacked, 1), (vector()(), 2)):
        obs = env.reset(seed=0)[0]
        for wanted in ([0, 0], [1, 1], [2, 0]):
            action = allowed_action(env, obs, generator)
            assert action.ravel().tolist() == wanted * rows
            obs = env.step(action)[0]
    assert {allowed_action(gym.make("CartPole-v1"), None, generator) for _ in range(20)} == {0, 1}
