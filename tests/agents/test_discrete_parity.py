"""PQN, C51, QR-DQN, discrete SAC and cloning against other libraries, from the same weights and data.

Both sides take one plain gradient step, so equal weights afterwards mean equal gradients.
"""

import numpy as np
import pytest
import rlax
import sb3_contrib
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import DistributionalQValueActor, ProbabilisticActor
from torchrl.objectives import BCLoss, DiscreteSACLoss, DistributionalDQNLoss

import functional_rl as frl
from functional_rl import testing, tree
from tests.agents.test_on_policy_parity import Noise

SPACE, ACTIONS, KEY = Box(-np.inf, np.inf, (4,)), Discrete(3), frl.key(0)
PLAIN, LR, GAMMA = {"hidden": (8,), "optimizer": frl.optim.sgd()}, 0.1, 0.9


def start(agent, **settings):
    """Targets that differ from the online networks show which of the two a loss reads."""
    state = agent.init(KEY, lr=LR, **settings)
    state = state._replace(targets=tree.map(lambda x: 3 * x, agent.init(frl.key(1)).targets))
    return state, testing.sample_batch(agent, state, SPACE, frl.key(2), size=16)


def perceptron(outputs, *last):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs), *last)


def pairs(ours, theirs):
    """Our parameters beside views of theirs, given those in the order of their layers."""
    for name, x in zip(("0.weight", "0.bias", "1.weight", "1.bias"), theirs, strict=True):
        yield ours.params[name], (x.data.mT if name.endswith("weight") else x.data).view_as(ours.params[name])


def of(params):
    named = {key: x for key, x in params.flatten_keys().items() if key.endswith(("weight", "bias"))}
    return [named[key] for key in sorted(named, key=lambda key: key.replace("weight", "a"))]


def data(batch):
    rows = tree.take(batch, 0)
    after = {"observation": rows.next_obs, "reward": rows.reward[:, None]}
    after |= dict.fromkeys(("done", "terminated"), rows.terminated[:, None])
    return TensorDict({"observation": rows.obs, "action": rows.action, "next": after}, [16])


def load(*each):
    for ours, theirs in each:
        for own, view in pairs(ours, theirs):
            view.copy_(own)


def descend(module, loss):
    loss.backward()
    torch.optim.SGD(module.parameters(), LR).step()
    module.zero_grad()


def assert_same(ours, theirs):
    testing.assert_trees_close(*map(list, zip(*pairs(ours, theirs), strict=True)), atol=1e-5)


def test_c51_matches_torchrl():
    class LogProbabilities(nn.Module):
        def forward(self, x):
            return x.unflatten(1, (3, 7)).mT.log_softmax(1)

    # TorchRL always lets the online network choose.
    support = {"num_atoms": 7, "lowest_return": -2, "highest_return": 1}
    agent = frl.agents.c51(SPACE, ACTIONS, next_action=frl.phases.online_greedy, **support, **PLAIN)
    network = DistributionalQValueActor(
        perceptron(21, LogProbabilities()),
        spec=Categorical(3),
        support=torch.linspace(-2, 1, 7),
        action_space="categorical",
    )
    loss, (state, batch) = DistributionalDQNLoss(network, gamma=GAMMA), start(agent, gamma=GAMMA)
    online = of(loss.value_network_params)
    load((state.variables["critic"], online), (state.targets["critic"], of(loss.target_value_network_params)))
    rows = data(batch)
    after, expected = agent.train_step(state, batch), loss(rows)["loss"]
    testing.assert_trees_close(after.metrics["critic_loss"], expected.detach())
    testing.assert_trees_close(agent.td_error(state, batch)[0], rows["td_error"].flatten())
    descend(loss, expected)
    assert_same(after.variables["critic"], online)


def test_qr_dqn_matches_sb3_contrib():
    layers = {"net_arch": [8], "n_quantiles": 5, "optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}}
    model = sb3_contrib.QRDQN(
        "MlpPolicy", Noise(ACTIONS), LR, 10, gamma=GAMMA, policy_kwargs=layers, device="cpu"
    )
    model.set_logger(Logger(None, []))
    # Their outputs go quantile by quantile, and ours action by action.
    critic = frl.nets.combine(
        {"mlp": frl.nets.mlp(4, (8,), 15)}, lambda calls, x: calls["mlp"](x).view(-1, 5, 3).mT
    )
    agent = frl.agents.qr_dqn(SPACE, ACTIONS, num_quantiles=5, critic=critic, **PLAIN)
    state, batch = start(agent, gamma=GAMMA)

    def inner(variables):
        return frl.Variables(variables["critic"].params["mlp"], {})

    online = list(model.quantile_net.parameters())
    load((inner(state.variables), online), (inner(state.targets), model.quantile_net_target.parameters()))
    rows = tree.take(batch, 0)
    sample = ReplayBufferSamples(
        rows.obs, rows.action[:, None], rows.next_obs, rows.terminated.float()[:, None], rows.reward[:, None]
    )
    model.replay_buffer.sample = lambda *args, **kwargs: sample
    model.train(1, 16)
    assert_same(inner(agent.train_step(state, batch).variables), online)


def stochastic(outputs):
    module = TensorDictModule(perceptron(outputs), ["observation"], ["logits"])
    return ProbabilisticActor(module, ["logits"], distribution_class=torch.distributions.Categorical)


def test_discrete_sac_matches_torchrl():
    agent = frl.agents.discrete_sac(SPACE, ACTIONS, **PLAIN)
    critic = TensorDictModule(perceptron(3), ["observation"], ["action_value"])
    options = {
        "loss_function": "l2",
        "alpha_init": 0.5,
        "target_entropy_weight": 0.89,
        "action_space": "categorical",
    }
    loss = DiscreteSACLoss(stochastic(3), critic, num_actions=3, **options)
    loss.make_value_estimator(gamma=GAMMA)
    state, batch = start(agent, gamma=GAMMA, alpha=0.5)
    theirs = {"actor": of(loss.actor_network_params), "critic": of(loss.qvalue_network_params)}
    load(*((state.variables[name], x) for name, x in theirs.items()))
    load((state.targets["critic"], of(loss.target_qvalue_network_params)))
    after = agent.train_step(state, batch)
    descend(loss, loss(data(batch))["loss_qvalue"])
    found = loss(data(batch))
    descend(loss, found["loss_actor"] + found["loss_alpha"])
    for name, x in theirs.items():
        assert_same(after.variables[name], x)
    testing.assert_trees_close(frl.phases.temperature(after), loss.log_alpha.detach().exp())


@pytest.mark.parametrize("actions", [ACTIONS, Box(-1, 1, (3,))])
def test_cloning_matches_torchrl(actions):
    agent = frl.agents.bc(SPACE, actions, **PLAIN)
    if actions is ACTIONS:
        loss = BCLoss(
            TensorDictModule(perceptron(3), ["observation"], ["action"]), loss_function="cross_entropy"
        )
    else:
        loss = BCLoss(
            TensorDictModule(perceptron(3, nn.Tanh()), ["observation"], ["action"]), loss_function="l2"
        )
    state, batch = start(agent)
    load((state.variables["actor"], theirs := of(loss.actor_network_params)))
    # Before any data, the normaliser divides by 1 and its epsilon.
    descend(loss, loss(data(batch._replace(obs=batch.obs / 1.001)))["loss_bc"])
    assert_same(agent.train_step(state, batch).variables["actor"], theirs)


def test_pqn_regresses_on_rlaxs_lambda_returns():
    module = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3))
    agent = frl.agents.pqn(SPACE, ACTIONS, critic=frl.ensemble([module]), epochs=7, batch_size=None)
    state = agent.init(KEY, lr=LR, gamma=GAMMA, trace_decay=0.6)
    rollout = testing.sample_batch(agent, state, SPACE, frl.key(2), size=3, steps=9)
    with torch.no_grad():
        now, after, wanted = module(rollout.obs), module(rollout.next_obs), torch.zeros(9, 3)
    # rlax knows no time limit, so it gets each stretch up to one apart.
    for env in range(3):
        for part in torch.arange(9).tensor_split(rollout.truncated[:-1, env].nonzero()[:, 0] + 1):
            columns = now, rollout.action, rollout.reward, GAMMA * ~rollout.terminated, after
            error = rlax.q_lambda(*(x[part, env].numpy() for x in columns), 0.6)
            wanted[part, env] = torch.tensor(np.array(error)) + now[part, env, rollout.action[part, env]]
    optimizer = torch.optim.RAdam(module.parameters(), LR)
    for _ in range(7):
        optimizer.zero_grad()
        (
            nn.functional.mse_loss(module(rollout.obs).gather(2, rollout.action[..., None])[..., 0], wanted)
            / 2
        ).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 10)
        optimizer.step()
    assert rollout.truncated.any() and rollout.terminated.any()
    testing.assert_trees_close(
        agent.train_step(state, rollout).variables["critic"], frl.ensemble([module]).init(KEY)
    )
