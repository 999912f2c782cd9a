"""PPO and A2C against Stable-Baselines3, which collects the rollouts and learns from them too."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

import functional_rl as frl
from functional_rl import ops, optim, random, tree

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

T, N = 11, 3
OBSERVATIONS = Box(-np.inf, np.inf, (4,))
SPACES = {"discrete": Discrete(3), "continuous": Box(-1, 1, (2,))}
SETTINGS = {"lr": 0.01, "gamma": 0.9, "gae_lambda": 0.8, "entropy_weight": 0.05}
THEIR_SETTINGS = {"learning_rate": 0.01, "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.05}


class Noise(gymnasium.Env):
    observation_space = OBSERVATIONS

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=4).astype(np.float32), {}

    def step(self, action):
        reward = self.np_random.normal() + np.sum(action)
        terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
        return self.reset()[0], float(reward), terminated, truncated, {}


class Recorder(BaseCallback):
    """Keeps the steps as the environment gave them, before time limits are folded into the rewards."""

    def _on_rollout_start(self):
        self.steps = []

    def _on_step(self):
        seen = self.locals
        cut = np.array([info["TimeLimit.truncated"] for info in seen["infos"]])
        pairs = zip(seen["infos"], seen["new_obs"], strict=True)
        next_obs = np.array([info.get("terminal_observation", obs) for info, obs in pairs])
        step = frl.Rollout(
            seen["obs_tensor"],
            seen["clipped_actions"],
            seen["rewards"],
            seen["dones"] & ~cut,
            next_obs,
            cut,
            {"action": seen["actions"].reshape(seen["clipped_actions"].shape), "log_prob": seen["log_probs"]},
        )
        self.steps.append(tree.map(lambda x: torch.as_tensor(x).clone(), step))
        return True


def params_of(policy):
    def layers(body, head):
        linears = [*body[::2], head]
        weights = {f"{i}.weight": layer.weight.T for i, layer in enumerate(linears)}
        return weights | {f"{i}.bias": layer.bias for i, layer in enumerate(linears)}

    actor = layers(policy.mlp_extractor.policy_net, policy.action_net)
    if hasattr(policy, "log_std"):
        actor = {"mean": actor, "log_std": {"value": policy.log_std}}
    both = {"actor": actor, "value": layers(policy.mlp_extractor.value_net, policy.value_net)}
    return tree.map(lambda x: x.detach().clone(), both)


def worst_error(monkeypatch, name, space, batch_size=None, tamper=lambda rollout: rollout, **parts):
    """The largest gap in any weight, loss, advantage or value target over two rollouts."""
    ours, theirs, settings = {}, {}, {}
    if name == "ppo":
        ours, settings = {"epochs": 3, "batch_size": batch_size}, {"clip_range": 0.05}
        theirs = {"n_epochs": 3, "batch_size": batch_size, **settings}
    envs = DummyVecEnv([lambda: Noise(space)] * N)
    theirs |= {"n_steps": T, "policy_kwargs": {"net_arch": [8, 8]}, "seed": 0, "device": "cpu"}
    model = getattr(sb3, name.upper())("MlpPolicy", envs, **theirs, **THEIR_SETTINGS)
    agent = frl.agents.RECIPES[name](OBSERVATIONS, space, hidden=(8, 8), **ours, **parts)
    state = agent.init(frl.key(0), **SETTINGS, **settings)
    variables = state.variables["actor_critic"]._replace(params=params_of(model.policy))
    state = state._replace(variables={"actor_critic": variables})
    recorder, gaps, orders, permutation = Recorder(), [], [], random.permutation

    def noted(key, size):
        drawn = permutation(key, size)
        # Their buffer is flattened environment by environment, and ours step by step.
        orders.extend((drawn % N * T + drawn // N).numpy())
        return drawn

    def train_both(their_train=model.train):
        nonlocal state
        rollout, buffer = tree.stack(recorder.steps), model.rollout_buffer
        assert rollout.terminated.any() and rollout.truncated.any()
        scored = tree.map(lambda x: x.flatten(0, 1), agent.train_step.prepare(state, tamper(rollout))[1])
        for got, wanted in ((scored.advantage, buffer.advantages), (scored.value_target, buffer.returns)):
            first_epoch = torch.tensor(wanted).T.flatten()[orders[0]] if orders else torch.tensor(wanted)
            gaps.append(got[: T * N] - first_epoch.flatten())
        orders.clear()
        state = agent.train_step(state, tamper(rollout))
        their_train()
        assert not orders
        params = state.variables["actor_critic"].params
        gaps.extend(tree.leaves(tree.map(torch.sub, params, params_of(model.policy))))
        logged = model.logger.name_to_value
        if name == "a2c":
            gaps.append(state.metrics["actor_loss"] - logged["train/policy_loss"])
            gaps.append(state.metrics["value_loss"] - logged["train/value_loss"])
            gaps.append(state.metrics["entropy"] + logged["train/entropy_loss"])
        else:
            clipped.append(logged["train/clip_fraction"])

    clipped = []
    monkeypatch.setattr(random, "permutation", noted)
    monkeypatch.setattr(np.random, "permutation", lambda size: orders.pop(0) if orders else np.arange(size))
    model.train = train_both
    model.learn(2 * T * N, callback=recorder)
    assert name == "a2c" or max(clipped) > 0
    return float(torch.cat([gap.flatten() for gap in gaps]).abs().max())


# 33 rows leave a last minibatch of 7 at size 13, and a lone row at size 16.
@pytest.mark.parametrize(("name", "batch_size"), [("ppo", 13), ("ppo", 16), ("a2c", None)])
@pytest.mark.parametrize("space", SPACES)
def test_updates_match(monkeypatch, record_property, name, batch_size, space):
    record_property("error", error := worst_error(monkeypatch, name, SPACES[space], batch_size))
    assert error < 1e-4


def time_limits_as_endings(rollout):
    return rollout._replace(terminated=rollout.terminated | rollout.truncated)


def clipped_actions(rollout):
    return rollout._replace(extras={**rollout.extras, "action": rollout.action})


@frl.declare(clip_range=frl.Setting(0.2))
def unclipped_objective(log_prob, old_log_prob, advantage, state):
    return -advantage * (log_prob - old_log_prob).exp()


@pytest.mark.parametrize(
    ("name", "space", "fault"),
    [
        ("ppo", "discrete", {"actor_objective": unclipped_objective}),
        ("ppo", "discrete", {"critic_loss": ops.half_mse}),
        ("ppo", "continuous", {"tamper": clipped_actions}),
        ("ppo", "continuous", {"normalize_advantages": False}),
        ("a2c", "discrete", {"tamper": time_limits_as_endings}),
        ("a2c", "discrete", {"optimizer": optim.rmsprop(eps=1e-8)}),
        (
            "a2c",
            "continuous",
            {"tamper": lambda rollout: rollout._replace(truncated=rollout.truncated & False)},
        ),
    ],
)
def test_the_comparison_catches(monkeypatch, name, space, fault):
    assert worst_error(monkeypatch, name, SPACES[space], 13, **fault) > 1e-3


@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_defaults_match(name):
    space = SPACES["continuous"]
    model = getattr(sb3, name.upper())("MlpPolicy", Noise(space), seed=0, device="cpu")
    agent = frl.agents.RECIPES[name](OBSERVATIONS, space)
    state = agent.init(frl.key(0))
    wanted = {
        "lr": model.learning_rate,
        "gamma": model.gamma,
        "gae_lambda": model.gae_lambda,
        "value_weight": model.vf_coef,
        "entropy_weight": model.ent_coef,
        "max_grad_norm": model.max_grad_norm,
    }
    if name == "ppo":
        wanted["clip_range"] = model.clip_range(1.0)
        assert agent.updates_per_call == model.n_epochs * model.n_steps // model.batch_size
    assert tree.map(float, state.settings) == pytest.approx(wanted)
    assert agent.run_defaults["rollout_steps"] == model.n_steps
    # Equal singular values mean the same shapes, orthogonal weights and the same gains.
    spectra = tree.map(
        lambda x: torch.linalg.svdvals(x) if x.ndim == 2 else x,
        (state.variables["actor_critic"].params, params_of(model.policy)),
    )
    torch.testing.assert_close(*spectra)
