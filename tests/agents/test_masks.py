"""Action masks, from each of their sources to each place where an action is chosen."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

import functional_rl as frl
from functional_rl import testing, tree
from tests.run.toys import Crash, results, stopped, train

KEY, SPACE = frl.key(0), Box(-1, 1, (2,))
RUNS = {
    "dqn": ({"hidden": [4]}, {"warmup": 10, "batch_size": 2, "n_step": 2}),
    "bootstrapped-dqn": ({"hidden": [4], "num_critics": 2}, {"warmup": 20, "batch_size": 2, "overlap": 2}),
    "recurrent-dqn": (
        {"memory_size": 2, "burn_in": 1, "sequence_length": 2},
        {"warmup": 16, "batch_size": 2},
    ),
    "ppo": ({"hidden": [4], "epochs": 1}, {"rollout_steps": 8, "normalize_observations": True}),
    "recurrent-ppo": ({"memory_size": 2, "epochs": 1}, {"rollout_steps": 8, "frame_stack": 2}),
}


class Strict(gym.Env):
    """It allows two of five actions, and none once it has ended. It raises at any other."""

    action_space = Discrete(5, start=2)

    def __init__(self, source="info", stuck_at=None):
        self.source, self.stuck_at, self.steps = source, stuck_at, 0
        self.observation_space = (
            Dict(x=SPACE, action_mask=Box(0, 1, (5,))) if source == "observation" else SPACE
        )
        if source == "method":
            self.action_masks = lambda: self.mask.tolist()

    def observe(self, is_over=False):
        self.mask = self.np_random.permutation(5) < 2 * (not is_over and self.steps != self.stuck_at)
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        obs = {"x": obs, "action_mask": self.mask.astype(np.float32)} if self.source == "observation" else obs
        return obs, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action - 2], "an illegal action"
        self.steps += 1
        terminated, truncated = self.np_random.random(2) < 0.1
        obs, info = self.observe(terminated or truncated)
        return obs, float(action), terminated, truncated, info


@pytest.mark.parametrize("source", ["info", "method", "observation"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow_unless("^(ppo|dqn)-|method")
def test_no_illegal_action_is_taken_in_training_or_evaluation(tmp_path, name, source):
    recipe = frl.Recipe(name, RUNS[name][0])
    result = train(
        tmp_path, recipe, lambda: Strict(source), action_masks=True, jit=source == "info", **RUNS[name][1]
    )
    assert result.state.step.all() and np.isfinite(result.returns).all()


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.slow_unless("NEXT_STEP")
def test_masks_hold_in_a_vector_environment_and_can_be_kept_from_the_actor(tmp_path, mode):
    def make():
        return gym.vector.SyncVectorEnv([lambda: Strict("observation")] * 3, autoreset_mode=mode)

    recipe = frl.Recipe("ppo", {"hidden": [4], "epochs": 1, "critic_only": ["action_mask"]})
    train(tmp_path, recipe, make, action_masks=True, rollout_steps=4, eval_episodes=5, jit=True)
    run = frl.load_run(tmp_path, env=make)
    policy = frl.export(run.agent, tree.take(run.state, 0), run.observation_space)
    assert policy({"action_mask": torch.eye(5), "x": torch.zeros(5, 2)}).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("source", ["info", "observation"])
def test_an_agent_that_has_masks_already_can_be_normalised_and_trained(tmp_path, source):
    space = Strict(source).observation_space
    agent = frl.agents.with_action_masks(frl.agents.dqn(space, Strict.action_space, hidden=(4,)), space)
    options = {"normalize_observations": True, "action_masks": source == "info", "warmup": 4, "batch_size": 2}
    assert train(tmp_path, agent, lambda: Strict(source), **options).state.step.all()


def test_the_environment_does_catch_an_agent_without_masks(tmp_path):
    with pytest.raises(AssertionError, match="an illegal action"):
        train(tmp_path, frl.Recipe("dqn"), Strict, warmup=20)


def test_an_agent_object_resumes_exactly_and_exports_its_masks(tmp_path):
    agent = frl.agents.dqn(SPACE, Strict.action_space, hidden=(4,))
    options = {"action_masks": True, "warmup": 4, "batch_size": 2, "workers": 2}
    train(tmp_path / "whole", agent, Strict, **options)
    with stopped(13, Crash):
        train(tmp_path / "pieces", agent, Strict, **options)
    frl.resume(tmp_path / "pieces", agent, Strict, quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")
    run = frl.load_run(tmp_path / "whole", agent, Strict)
    frl.export(run.agent, tree.take(run.state, 0), run.observation_space, tmp_path / "policy.pt2")
    obs = {"action_mask": torch.eye(6, 5, dtype=torch.int8), "observation": torch.zeros(6, 2)}
    assert torch.export.load(tmp_path / "policy.pt2").module()(obs).tolist() == [2, 3, 4, 5, 6, 2**63 - 1]


@pytest.mark.parametrize("rule", [frl.phases.target_greedy, frl.phases.online_greedy])
def test_a_target_takes_the_best_allowed_value(rule):
    def values(variables, inputs, key, training):
        return variables.params["q"].expand(len(inputs[0]), 3), {}

    critic = frl.Network(lambda key: frl.Variables({"q": torch.tensor([1.0, 8.0, 4.0])}, {}), values)
    agent = frl.agents.with_action_masks(
        frl.agents.dqn(SPACE, Discrete(3), critic=critic, next_action=rule), SPACE
    )
    masks = torch.tensor([[[1, 1, 1], [1, 0, 1], [1, 0, 0], [0, 0, 0]]])
    obs, next_obs = ({"observation": torch.zeros(1, 4, 2), "action_mask": x} for x in (masks | 1, masks))
    batch = frl.Transition(
        obs, torch.zeros(1, 4).long(), torch.ones(1, 4), torch.tensor([[0, 0, 0, 1]]).bool(), next_obs
    )
    assert agent.td_error(agent.init(KEY, gamma=0.5), batch).tolist() == [[4, 2, 0.5, 0]]


@pytest.mark.parametrize("actions", [Discrete(4), MultiDiscrete([2, 2], start=[5, 0]), MultiBinary(2)])
def test_a_masked_agent_keeps_the_laws(actions):
    space = Dict(x=SPACE, action_mask=Box(1, 1, (4,), np.int8))
    agent = frl.agents.with_action_masks(frl.agents.ppo(space, actions, hidden=(4,), epochs=1), space)
    testing.assert_agent_laws(agent, space, ["pure", "population_equals_loop", "follows_device"])
    obs = {"x": torch.zeros(200, 2), "action_mask": torch.tensor([0, 1, 1, 1]).repeat(200, 1)}
    taken = frl.spaces.actions_of(actions).from_env(agent.act(agent.init(KEY), obs, KEY)).unique(dim=0)
    assert taken.tolist() == ([1, 2, 3] if isinstance(actions, Discrete) else [[1, 0], [1, 1]])


def test_a_row_without_a_legal_action_is_named(tmp_path):
    agent = frl.agents.with_action_masks(frl.agents.dqn(SPACE, Discrete(2)), SPACE)
    obs = {
        "observation": torch.zeros(2, 3, 2),
        "action_mask": (torch.arange(6) != 5).view(2, 3, 1).expand(2, 3, 2),
    }
    states = frl.population(agent).init(frl.split(KEY, 2))
    for key in (None, KEY):
        with pytest.raises(frl.InputError, match="row 2 allows no action"):
            agent.act(tree.take(states, 1), tree.take(obs, 1), key)
    with pytest.raises(frl.InputError, match="row 2 of member 1 allows no action"):
        frl.population(agent).act(states, obs)
    with pytest.raises(frl.InputError, match=r"(?s)allows no action.*member 0 failed after step 11"):
        train(tmp_path, frl.Recipe("dqn"), lambda: Strict(stuck_at=12), action_masks=True, warmup=20, seeds=1)


@pytest.mark.parametrize("stuck_at", [99, 3])
def test_masks_hold_in_the_compiled_loop(tmp_path, stuck_at):
    def observed(steps):
        return steps, {"action_mask": ((torch.arange(3) == steps % 3) & (steps != stuck_at)).to(torch.int8)}

    env = frl.pure.Env(
        lambda key, settings: observed(torch.tensor(0)),
        lambda steps, action, *_: (*observed(steps + 1), (action == steps % 3).float(), False),
        Dict(action_mask=MultiBinary(3)),
        Discrete(3),
        6,
    )
    options = {"action_masks": True, "warmup": 12, "batch_size": 2, "jit": True}
    if stuck_at < 6:
        with pytest.raises(frl.InputError, match="member 0 allowed no action at step 4"):
            train(tmp_path, frl.Recipe("dqn"), env, **options)
    else:
        assert train(tmp_path, frl.Recipe("dqn"), env, **options).returns.tolist() == [6, 6]
        assert set(np.genfromtxt(tmp_path / "metrics.csv", delimiter=",", names=True)["episode_return"]) == {
            6
        }


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("dqn", "CartPole-v1", "needs an entry action_mask"),
        ("td3", "Pendulum-v1", "need discrete actions"),
        ("dqn", "frl/CartPole-v1", "must hold"),
    ],
)
def test_an_environment_without_masks_is_refused(tmp_path, algorithm, env, message):
    with pytest.raises(frl.InputError, match=message):
        train(tmp_path, frl.Recipe(algorithm), env, action_masks=True)


class SelfMasked(nn.Linear):
    def forward(self, legal):
        return super().forward(legal).masked_fill(legal == 0, -torch.inf)


def test_epsilon_greedy_is_uniform_over_what_a_network_does_not_mask():
    agent = frl.agents.dqn(Box(0, 1, (4,)), Discrete(4), critic=frl.from_module(lambda: SelfMasked(4, 4)))
    counts = agent.act(agent.init(KEY), torch.tensor([1.0, 0, 1, 1]).repeat(3000, 1), KEY).bincount()
    assert counts[1] == 0 and (counts[[0, 2, 3]] - 1000).abs().max() < 100


class Noisy(nn.Sequential):
    def __init__(self, scale):
        super().__init__(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.9), nn.Linear(8, 3))
        self.scale = scale

    def forward(self, x):
        q = super().forward(x)
        return q + self.scale * torch.randn_like(q) if self.training and self.scale else q


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("scale", "different"), [(10, 3), (1e-9, 1), (0, 1)])
def test_a_noisy_network_explores_by_its_noise_alone(scale, different, jit):
    agent = frl.agents.dqn(SPACE, Discrete(3), critic=frl.from_module(lambda: Noisy(scale)))
    state, act = agent.init(KEY, epsilon_start=0, epsilon_end=0), frl.jit(agent.act) if jit else agent.act
    taken = {int(act(state, torch.ones(1, 2), key)) for key in frl.split(KEY, 30)}
    assert len(taken) == different and int(agent.act(state, torch.ones(1, 2))) in taken


def test_an_agent_that_was_not_assembled_is_refused():
    agent = frl.agents.dqn(SPACE, Discrete(2))
    with pytest.raises(frl.InputError, match="assemblers"):
        frl.agents.with_action_masks(dataclasses.replace(agent, act=lambda *args: None), SPACE)


@pytest.mark.parametrize("allowed", [1, 5, 9])
def test_discrete_sacs_target_entropy_can_be_reached_under_a_mask(allowed):
    actor = frl.from_module(lambda: nn.Sequential(nn.Linear(2, 9), nn.Threshold(100, 0)))
    plain = frl.agents.discrete_sac(SPACE, Discrete(9), hidden=(4,), actor=actor, optimizer=frl.optim.sgd())
    agent = frl.agents.with_action_masks(plain, SPACE)
    obs = {"observation": torch.ones(1, 4, 2), "action_mask": (torch.arange(9) < allowed).expand(1, 4, 9)}
    batch = frl.Transition(obs, torch.zeros(1, 4).long(), torch.ones(1, 4), torch.zeros(1, 4).bool(), obs)
    state = agent.train_step(agent.init(KEY, lr=1.0), batch)
    # All logits are 0, so the entropy exceeds its target by 0.11 log(allowed), and the temperature falls.
    assert float(frl.phases.temperature(state)) == pytest.approx(allowed**-0.11, rel=1e-5)
