"""Actions with several entries, a kind of action of the user's own, and observations for the critic alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

import functional_rl as frl
from functional_rl import testing, tree
from functional_rl.run.description import Description
from functional_rl.run.plan_building import make_plan
from tests.run.toys import train

KEY = frl.key(0)


class Echo(gym.Env):
    """It shows an action, and pays for each entry of that which the agent takes."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float(np.isclose(action, self.shown).mean()), True, False, {}


@pytest.mark.parametrize(
    "space", [MultiDiscrete([[2, 3]], start=[[-1, 4]]), MultiBinary([2, 2]), MultiBinary(1)]
)
@pytest.mark.slow_unless("space0")
def test_ppo_learns_to_choose_each_entry(tmp_path, space):
    recipe, periods = frl.Recipe("ppo", {"hidden": [16], "epochs": 4}), {"eval_every": 999, "log_every": 999}
    options = {"steps": 768, "seeds": 1, "num_envs": 16, "rollout_steps": 4, "checkpoint_every": 0, **periods}
    assert (
        train(
            tmp_path, recipe, lambda: Echo(space), settings={"lr": 0.02}, eval_episodes=20, **options
        ).returns
        == 1
    )
    run = frl.load_run(tmp_path, env=lambda: Echo(space))
    obs = testing.sample_space(space, KEY, (9,))
    assert torch.equal(frl.export(run.agent, tree.take(run.state, 0), space)(obs), obs)


class Shares(Box):
    """Three numbers that add up to 1."""

    def __init__(self):
        super().__init__(0, 1, (3,))

    def sample(self):
        return np.float32([1, 0, 0])

    def contains(self, x):
        return super().contains(x) and np.isclose(x.sum(), 1)

    def actions(self):
        return SoftmaxActions(self)


class SoftmaxActions(frl.spaces.BoxActions):
    def from_env(self, action):
        return (action.log() - action.log().mean(1, keepdim=True)) / 3

    def to_env(self, unit):
        return (3 * unit).softmax(1)


@pytest.mark.parametrize(
    ("name", "options"), [("ppo", {"rollout_steps": 4}), ("sac", {"warmup": 6, "batch_size": 2})]
)
def test_a_space_of_ones_own_brings_its_own_mapping(tmp_path, name, options):
    assert train(
        tmp_path, frl.Recipe(name, {"hidden": [4]}), lambda: Echo(Shares()), steps=8, **options
    ).state.step.all()


def test_an_agent_for_the_plain_space_is_refused_there(tmp_path):
    with pytest.raises(frl.InputError, match="the environment in Shares"):
        train(tmp_path, frl.agents.sac(Shares(), Box(0, 1, (3,)), hidden=(4,)), lambda: Echo(Shares()))


def test_code_that_was_compiled_for_a_plain_space_is_not_reused_for_it():
    plans = [
        make_plan(Description(frl.Recipe("sac"), lambda x=x: Echo(x), None, {}, {"steps": 1}))
        for x in (Box(0, 1, (3,)), Shares())
    ]
    assert plans[0].compile_cache_key and not plans[1].compile_cache_key


def test_a_mapping_may_bring_its_own_distribution():
    class Angle(frl.spaces.Actions):
        def __init__(self, space):
            self.space, self.shape, self.size = space, (1,), 2

        def head(self, output):
            return frl.ops.Gaussian(
                torch.atan2(output[:, :1], 1 + output[:, 1:]), torch.zeros_like(output[:, :1])
            )

        def from_env(self, action):
            return action

        def to_env(self, action):
            return action % (2 * np.pi)

    circle = type("Circle", (Box,), {"actions": lambda self: Angle(self)})(0, 2 * np.pi, (1,))
    testing.assert_agent_laws(
        frl.agents.a2c(circle, circle, hidden=(4,)), circle, ["finite", "population_equals_loop"]
    )
    with pytest.raises(frl.InputError, match="needs BoxActions"):
        frl.agents.td3(circle, circle)


SPLIT = Dict(camera=Box(-1, 1, (2,)), secret=Box(-1, 1, (3,)))


@pytest.mark.parametrize("name", ["td3", "sac", "crossq", "tqc", "iql", "td3-bc", "ppo", "recurrent-ppo"])
def test_only_the_critic_sees_what_is_critic_only(name):
    agent = frl.agents.RECIPES[name](SPLIT, Box(-1, 1, (1,)), hidden=(8,), critic_only=["secret"])
    state, obs = agent.init(KEY), testing.sample_space(SPLIT, KEY, (4,))
    state = agent.train_step(state, testing.sample_batch(agent, state, SPLIT, KEY))
    memory = {"memory": agent.init_memory(state, obs)} if agent.init_memory else {}
    action, spoiled = agent.act(state, obs, **memory), {**obs, "secret": obs["secret"] * torch.nan}
    testing.assert_trees_equal(agent.act(state, spoiled, **memory), action)
    assert agent.value(state, spoiled, tree.leaves(action)[0]).isnan().all()
    if name in ("td3-bc", "ppo", "recurrent-ppo"):
        policy = frl.export(agent, state, SPLIT)
        testing.assert_trees_close(policy({"camera": obs["camera"]}, *memory.values()), action)
        assert not [x for x, _ in policy.named_buffers() if "secret" in x or "critic_params_value" in x]


@pytest.mark.parametrize(
    ("space", "names", "message"),
    [(SPLIT, ["secrte"], "'secret'"), (Box(0, 1), ["x"], "Dict"), (SPLIT, list(SPLIT), "empty")],
)
def test_a_bad_critic_only_is_refused(space, names, message):
    with pytest.raises(frl.InputError, match=message):
        frl.agents.td3(space, Box(-1, 1, (1,)), critic_only=names)
