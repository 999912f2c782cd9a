"""TD3+BC, IQL and CQL against TorchRL's losses, from the same weights, data and noise.

Both sides take plain gradient steps, so equal weights afterwards mean equal gradients.
"""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.overrides import TorchFunctionMode
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, IQLLoss, SoftUpdate, TD3BCLoss

import functional_rl as frl
from functional_rl import ops, optim, phases, random, tree
from functional_rl.phases import implicit, pessimism

ROWS, SAMPLES, LR, GAMMA, TAU = 12, 10, 0.02, 0.99, 0.005
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))


class Perceptron(nn.Sequential):
    def __init__(self, inputs, outputs, head=lambda x: x):
        super().__init__(nn.Linear(inputs, 8), nn.Linear(8, outputs))
        self.head = head

    def forward(self, *inputs):
        return self.head(self[1](self[0](torch.cat(inputs, -1)).relu()))


class BoundedMean(Perceptron):
    def __init__(self):
        super().__init__(3, 2, torch.tanh)
        self.value = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        mean = super().forward(obs)
        return mean, self.value.exp().expand_as(mean)


def stochastic(module, distribution):
    module = TensorDictModule(module, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=distribution)


def critic():
    return ValueOperator(Perceptron(5, 1), ["observation", "action"])


class Replaying(TorchFunctionMode):
    """Answers TorchRL's random calls with our draws."""

    def __init__(self, draws):
        super().__init__()
        self.draws = draws

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.randn_like, torch.Tensor.normal_, torch.Tensor.uniform_):
            kind, unit = self.draws.pop(0)
            assert kind == ("uniform" if func is torch.Tensor.uniform_ else "normal")
            # CQL's samples are [samples, B, A] here, and [B * samples, A] there.
            unit = unit.movedim(0, -2).reshape(args[0].shape) if unit.ndim == 3 else unit
            return args[1] + (args[2] - args[1]) * unit if kind == "uniform" else unit
        return func(*args, **kwargs or {})


@pytest.fixture
def draws(monkeypatch):
    """Every standard draw that our agent makes, in order."""
    made = []

    def noting(kind):
        draw = getattr(random, kind)

        def noted(key, shape=(), *bounds):
            made.append((kind, torch.func.debug_unwrap(draw(key, shape))))
            return draw(key, shape, *bounds)

        return noted

    for kind in ("normal", "uniform"):
        monkeypatch.setattr(random, kind, noting(kind))
    return made


def paired_weights(state, loss):
    """Our weights beside views of theirs, for every online and target network."""
    names = {"actor": "actor", "critic": "qvalue", "value": "value"}
    for prefix, networks in (("", state.variables), ("target_", state.targets)):
        for name in networks.keys() & names.keys():
            theirs = getattr(loss, f"{prefix}{names[name]}_network_params").flatten_keys()
            for path, ours in tree.named_leaves(networks[name].params).items():
                (found,) = (x.data for key, x in theirs.items() if key.endswith(path.split("/")[-1]))
                yield ours, found.mT if path.endswith("weight") else found


def descend(loss, *parts):
    """One gradient step on everything that the sum of `parts` reaches."""
    loss.zero_grad()
    sum(parts).backward()
    torch.optim.SGD(loss.parameters(), LR).step()
    return sum(parts).detach()


def worst_error(recipe, loss, their_step, draws, settings=None, **parts):
    """The largest gap in any loss or weight over two calls of `train_step`."""
    agent = recipe(OBSERVATIONS, ACTIONS, hidden=(8,), optimizer=optim.sgd(), **parts)
    state = agent.init(frl.key(0), lr=LR, **settings or {})
    # Targets that differ from the online networks show which of the two a loss reads.
    state = state._replace(targets=tree.map(lambda x: 2 * x, agent.init(frl.key(1)).targets))
    # High enough for some of IQL's weights to reach their cap.
    state.targets["critic"].params["1.bias"].fill_(1.5)
    loss.make_value_estimator(gamma=GAMMA)
    follow, gaps = SoftUpdate(loss, tau=TAU).step, []
    for ours, theirs in paired_weights(state, loss):
        theirs.copy_(ours)
    for key in frl.split(frl.key(2), 2):
        x = random.normal(key, (agent.updates_per_call, ROWS, 11))
        batch = frl.Transition(
            x[..., :3], x[..., 3:5].clamp(-1, 1), x[..., 5], x[..., 6] > 0.5, x[..., 7:10], x[..., 10] > 0.5
        )
        draws.clear()
        if agent.observe:
            # TorchRL leaves standardising to its caller.
            rows = tree.map(lambda x: x.flatten(0, 1), batch)
            state = agent.observe(state._replace(extras=fresh_extras(agent, draws)), rows)
        state = agent.train_step(state, batch)
        if agent.observe:
            mean, scale = rows.obs.mean(0), rows.obs.std(0, correction=0) + 1e-3
            batch = batch._replace(obs=(batch.obs - mean) / scale, next_obs=(batch.next_obs - mean) / scale)
        with Replaying(draws):
            wanted = their_step([as_tensordict(tree.take(batch, i)) for i in range(len(x))], follow)
        assert not draws
        gaps += [state.metrics[name] - value for name, value in wanted.items()]
        gaps += [ours - theirs for ours, theirs in paired_weights(state, loss)]
    return float(torch.cat([gap.flatten() for gap in gaps]).abs().max())


def fresh_extras(agent, draws):
    extras = agent.init(frl.key(0)).extras
    draws.clear()
    return extras


def as_tensordict(rows):
    after = {"reward": rows.reward, "terminated": rows.terminated, "done": rows.terminated | rows.truncated}
    after = {"observation": rows.next_obs, **tree.map(lambda x: x.unsqueeze(1), after)}
    return TensorDict({"observation": rows.obs, "action": rows.action, "next": after}, [ROWS])


def td3_bc_error(draws, **parts):
    actor = TensorDictModule(Perceptron(3, 2, torch.tanh), ["observation"], ["action"])
    loss = TD3BCLoss(actor, critic(), bounds=(-1, 1), loss_function="l2")

    def step(batches, follow):
        critic_losses = [descend(loss, loss.qvalue_loss(batch)[0]) for batch in batches]
        actor_loss = descend(loss, loss.actor_loss(batches[-1])[0])
        follow()
        return {"critic_loss": critic_losses[-1], "actor_loss": actor_loss}

    return worst_error(frl.agents.td3_bc, loss, step, draws, **parts)


def iql_error(draws, **parts):
    networks = stochastic(BoundedMean(), IndependentNormal), critic(), ValueOperator(Perceptron(3, 1))
    loss = IQLLoss(*networks, loss_function="l2", temperature=3.0, expectile=0.7)

    def step(batches, follow):
        in_order = {"value": loss.value_loss, "actor": loss.actor_loss, "critic": loss.qvalue_loss}
        losses = {f"{name}_loss": descend(loss, fn(*batches)[0]) for name, fn in in_order.items()}
        follow()
        return losses

    return worst_error(frl.agents.iql, loss, step, draws, **parts)


def cql_error(draws, settings=None, **parts):
    actor = stochastic(Perceptron(3, 4, lambda x: (x[..., :2], x[..., 2:].exp())), TanhNormal)
    options = {"min_q_weight": 5.0, "num_random": SAMPLES, "target_entropy": -2.0}
    loss = CQLLoss(actor, critic(), loss_function="l2", **options)

    def step(batches, follow):
        (batch,) = batches
        critic_loss = descend(loss, loss.q_loss(batch)[0], loss.cql_loss(batch)[0])
        follow()
        temperature, (actor_loss, seen) = loss.log_alpha.detach().exp(), loss.actor_loss(batch)
        descend(loss, actor_loss, loss.alpha_loss(TensorDict(seen, [ROWS]))[0])
        return {"critic_loss": critic_loss, "actor_loss": actor_loss.detach(), "temperature": temperature}

    return worst_error(frl.agents.cql, loss, step, draws, {"actor_lr": LR, **(settings or {})}, **parts)


@pytest.mark.parametrize("compare", [td3_bc_error, iql_error, cql_error])
def test_losses_and_gradients_match(draws, record_property, compare):
    record_property("error", error := compare(draws))
    assert error < 1e-4


def gradient_through_lambda(q, sample, state, batch, key):
    value = q(sample.action, slice(0, 1))[0]
    return ops.mse(sample.action, batch.action).mean(1) - 2.5 * value / value.abs().mean()


@pytest.mark.parametrize(
    ("compare", "fault"),
    [
        (td3_bc_error, {"actor_objective": gradient_through_lambda}),
        (iql_error, {"settings": {"advantage_scale": 1 / 3}}),
        (iql_error, {"settings": {"expectile": 0.3}}),
        (cql_error, {"next_action": phases.soft_action}),
    ],
    ids=["gradient through lambda", "dividing by beta", "mirrored expectile", "entropy in the backup"],
)
def test_the_comparison_catches(draws, compare, fault):
    assert compare(draws, **fault) > 1e-3


def test_the_comparison_catches_online_critics_in_iqls_weight(draws, monkeypatch):
    monkeypatch.setattr(phases.Learner, "target", lambda self, state: state.variables[self.name])
    assert iql_error(draws) > 1e-3


def test_the_comparison_catches_uncapped_weights_in_iql(draws, monkeypatch):
    monkeypatch.setattr(implicit, "_LARGEST_WEIGHT", torch.inf)
    assert iql_error(draws) > 1e-3


@pytest.mark.parametrize(
    "fault",
    [lambda action, density: (action, 0 * density), lambda action, density: ((action + 1) / 2, density)],
    ids=["no density correction", "half the range"],
)
def test_the_comparison_catches_wrong_uniform_samples_in_cql(draws, monkeypatch, fault):
    monkeypatch.setattr(pessimism, "Sample", lambda *own, kind=pessimism.Sample: kind(*fault(*own)))
    assert cql_error(draws) > 1e-3
