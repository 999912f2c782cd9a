"""SAC, TQC, CrossQ and DQN against Stable-Baselines3's own `train`, and REDQ against TorchRL's losses."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import functional_rl as frl
from functional_rl import agents, ops, optim, phases, random, tree

KEY, UPDATES, ROWS, HIDDEN = frl.key(0), 9, 32, (16, 16)
OBSERVATIONS = Box(-np.inf, np.inf, (3,))
ACTIONS = Box(np.float32([0, -3]), np.float32([1, 5]))
LOW, HIGH = torch.tensor(ACTIONS.low), torch.tensor(ACTIONS.high)
RENORM_NAMES = {"scale": "scale", "bias": "shift", "ra_mean": "mean", "ra_var": "variance", "steps": "count"}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def draws(monkeypatch):
    """Records our normal draws. Calling it returns them in order."""
    asked, normal = [], random.normal
    monkeypatch.setattr(random, "normal", lambda *args: asked.append(args) or normal(*args))
    return lambda: [normal(*args) for args in asked]


def replay_noise(monkeypatch, noise):
    noise = iter(noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: next(noise))


def make_data(n_step=False):
    x = torch.randn(UPDATES, ROWS, 12)
    action = LOW + (HIGH - LOW) * x[..., 3:5].sigmoid()
    data = frl.Transition(x[..., :3], action, 2 * x[..., 5], x[..., 6] > 0.7, x[..., 7:10])
    if not n_step:
        return data
    steps = torch.randint(1, 4, (UPDATES, ROWS))
    return data._replace(steps=steps, later_rewards=x[..., 10:] * (steps[..., None] > torch.tensor([1, 2])))


def unit(action):
    return 2 * (action - LOW) / (HIGH - LOW) - 1


def distance(a, b):
    return torch.stack(tree.leaves(tree.map(lambda x, y: (x - y).abs().max().float(), a, b))).max().item()


def variables_of(layers):
    """A list of torch layers in the layout of `mlp`."""
    params, buffers, index = {}, {}, 0
    for layer in layers:
        if isinstance(layer, nn.Linear):
            params |= {f"{index}.weight": layer.weight.T, f"{index}.bias": layer.bias}
            index += 1
        else:
            params |= {f"{index}.input_{RENORM_NAMES[n]}": x for n, x in layer.named_parameters()}
            buffers |= {f"{index}.input_{RENORM_NAMES[n]}": x for n, x in layer.named_buffers()}
    return tree.map(lambda x: x.detach().contiguous().clone(), frl.Variables(params, buffers))


def stacked(networks):
    return tree.stack([variables_of(layers) for layers in networks])


def reference(name, actions, **options):
    """The reference model at its own defaults, with targets that start away from the online weights."""
    package = pytest.importorskip("sb3_contrib" if name in ("TQC", "CrossQ") else "stable_baselines3")
    from stable_baselines3.common.logger import Logger

    env = gymnasium.Env()
    env.observation_space, env.action_space = OBSERVATIONS, actions
    layout = {"net_arch": list(HIDDEN), **options.pop("policy_kwargs", {})}
    model = getattr(package, name)(
        "MlpPolicy", env, buffer_size=1, policy_kwargs=layout, device="cpu", **options
    )
    model.set_logger(Logger(None, []))
    for path, parameter in model.policy.named_parameters():
        if "_target" in path:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def train_reference(model, row, action):
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    reward, discount = row.reward, None
    if isinstance(row.steps, torch.Tensor):
        reward = reward + row.later_rewards @ (model.gamma ** torch.tensor([1, 2]))
        discount = model.gamma ** row.steps[:, None]
    done = row.terminated[:, None].float()
    sample = ReplayBufferSamples(row.obs, action, row.next_obs, done, reward[:, None], discount)
    model.replay_buffer.sample = lambda *_, **__: sample
    model.train(gradient_steps=1, batch_size=ROWS)
    return model.logger.name_to_value


# SAC, TQC and CrossQ


def learned_by(model):
    """The reference's variables, without the temperature, and its targets."""
    actor = model.actor
    head = nn.Linear(HIDDEN[-1], 4)
    for name in ("weight", "bias"):
        getattr(head, name).data = torch.cat([getattr(actor.mu, name), getattr(actor.log_std, name)])
    variables = {"actor": variables_of([*actor.latent_pi, head]), "critic": stacked(model.critic.q_networks)}
    target = getattr(model, "critic_target", None)
    return variables, {"critic": stacked(target.q_networks)} if target else {}


def remove_rounding_traps(name, model):
    """Remove from the reference what turns on an epsilon or on rounding, both of which Adam magnifies."""
    # It adds 1e-6 inside log(1 - tanh^2), where we use the exact form.
    model.actor.action_dist.epsilon = 0.0
    if name == "TQC":
        # It averages over the critics, where we sum. Adam tells the two apart only by its epsilon.
        model.critic.optimizer.param_groups[0]["eps"] /= len(model.critic.q_networks)
    if name == "CrossQ":
        # The next normalisation cancels the bias of a unit that is always on, so its gradient is noise.
        for layer in model.policy.modules():
            if isinstance(layer, nn.Linear):
                layer.bias.data *= 0.1


def soft_errors(monkeypatch, draws, name, theirs=None, settings=None, n_step=False, **parts):
    """The largest difference in the learned state, and in the losses, from the same start."""
    model, data = reference(name, ACTIONS, **(theirs or {})), make_data(n_step)
    remove_rounding_traps(name, model)
    agent = getattr(agents, name.lower())(OBSERVATIONS, ACTIONS, hidden=HIDDEN, **parts)
    state, (variables, targets) = agent.init(KEY, **(settings or {})), learned_by(model)
    state = state._replace(variables=state.variables | variables, targets=targets)
    for first in range(0, UPDATES, agent.updates_per_call):
        state = agent.train_step(state, tree.take(data, slice(first, first + agent.updates_per_call)))

    noise = draws()
    if name != "CrossQ":
        # These two sample the actor's action before the next action.
        noise = [noise[i ^ 1] for i in range(len(noise))]
    replay_noise(monkeypatch, noise)
    for index in range(UPDATES):
        logs = train_reference(model, tree.take(data, index), unit(data.action[index]))

    ours = dict(state.variables)
    log_alpha = state.settings["alpha"].log()
    if "temperature" in ours:
        log_alpha = log_alpha + ours.pop("temperature").params["value"]
    their_log_alpha = model.ent_coef_tensor.log() if model.log_ent_coef is None else model.log_ent_coef
    # TQC's reference averages over the critics, where we sum.
    critic_loss = state.metrics["critic_loss"] / (len(model.critic.q_networks) if name == "TQC" else 1)
    return (
        distance((ours, state.targets, log_alpha), (*learned_by(model), their_log_alpha)),
        distance(
            (critic_loss, state.metrics["actor_loss"]), (logs["train/critic_loss"], logs["train/actor_loss"])
        ),
    )


FAST = {"theirs": {"learning_rate": 3e-3}, "settings": {"lr": 3e-3}}
FIVE = {"policy_kwargs": {"n_critics": 5}}
CASES = {
    "sac": {"name": "SAC"},
    "sac-fast": {"name": "SAC", **FAST},
    "sac-fixed": {
        "name": "SAC",
        "theirs": {"ent_coef": 0.2},
        "settings": {"alpha": 0.2},
        "learn_temperature": False,
    },
    "sac-cool-start": {"name": "SAC", "theirs": {"ent_coef": "auto_0.1"}, "settings": {"alpha": 0.1}},
    "sac-n-step": {"name": "SAC", "n_step": True},
    "tqc": {"name": "TQC", "theirs": FIVE},
    "tqc-cool-start": {
        "name": "TQC",
        "theirs": {"ent_coef": "auto_0.01", **FIVE},
        "settings": {"alpha": 0.01},
    },
    "tqc-n-step": {"name": "TQC", "theirs": FIVE, "n_step": True},
    "crossq": {"name": "CrossQ"},
    # Near its target the entropy's excess changes sign, which shows the temperature's momentum.
    "crossq-near-target": {
        "name": "CrossQ",
        "theirs": {"target_entropy": 1.2},
        "settings": {"target_entropy": 1.2},
    },
    "crossq-n-step": {"name": "CrossQ", "n_step": True},
}


@pytest.mark.parametrize("case", CASES)
def test_nine_updates_match_the_reference(monkeypatch, draws, record_property, case):
    errors = soft_errors(monkeypatch, draws, **CASES[case])
    record_property("largest_errors", errors)
    assert errors[0] < 1e-4 and errors[1] < 1e-4


def truncated_within_each_critic(dropped):
    return lambda values, key: values.sort().values[..., :-dropped].transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("sac", {"reduction": ops.mean}),
        ("sac", {"actor_objective": phases.soft_objective(ops.mean)}),
        ("sac", {"settings": {"tau": 0.004}}),
        ("sac", {"settings": {"target_entropy": 2.0}}),
        ("sac-fixed", {"next_action": phases.sampled_action}),
        ("sac-fixed", {"learn_temperature": True}),
        ("tqc-cool-start", {"actor_objective": phases.soft_objective(ops.truncated_atoms(2))}),
        ("crossq", {"optimizer": optim.adam()}),
        ("crossq", {"renorm_warmup": 0}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x.get("settings", x)),
)
def test_the_comparison_catches_a_planted_fault(monkeypatch, draws, case, fault):
    assert soft_errors(monkeypatch, draws, **CASES[case] | fault)[0] > 1e-4


def test_the_comparison_catches_truncation_within_each_critic(monkeypatch, draws):
    monkeypatch.setattr(ops, "truncated_atoms", truncated_within_each_critic)
    assert soft_errors(monkeypatch, draws, **CASES["tqc"])[0] > 1e-4


def test_the_comparison_catches_the_networks_momentum_on_the_temperature(monkeypatch, draws):
    learned = phases.learned_temperature
    monkeypatch.setattr(
        phases, "learned_temperature", lambda _, target: learned(optim.adam(betas=(0.5, 0.999)), target)
    )
    assert soft_errors(monkeypatch, draws, **CASES["crossq-near-target"])[0] > 1e-4


def test_the_comparison_catches_a_loss_of_the_wrong_scale_which_adam_hides(monkeypatch, draws):
    assert soft_errors(monkeypatch, draws, "SAC", critic_loss=ops.mse)[1] > 1e-4


# DQN


def dqn_errors(settings=None, n_step=False, **parts):
    actions, data = Discrete(4), make_data(n_step)
    # Large observations in every second batch push its gradient over the clip.
    size = torch.tensor([1.0, 300.0]).repeat(UPDATES)[:UPDATES, None, None]
    data = data._replace(obs=data.obs * size, action=torch.randint(4, (UPDATES, ROWS)))
    model = reference("DQN", actions, learning_rate=1e-3, target_update_interval=16)
    agent = agents.dqn(OBSERVATIONS, actions, hidden=HIDDEN, **parts)

    def learned():
        return [{"critic": stacked([net.q_net])} for net in (model.q_net, model.q_net_target)]

    state = agent.init(KEY, **{"lr": 1e-3, "target_period": 4, **(settings or {})})
    state = state._replace(variables=learned()[0], targets=learned()[1])
    for index in range(UPDATES):
        state = agent.train_step(state, tree.take(data, [index]))
        logs = train_reference(model, tree.take(data, index), data.action[index, :, None])
        # The reference copies its target while it collects, 4 steps for each update.
        for _ in range(4):
            model._on_step()
    return (
        distance([state.variables, state.targets], learned()),
        distance(state.metrics["critic_loss"], logs["train/loss"]),
    )


@pytest.mark.parametrize("n_step", [False, True], ids=["one-step", "n-step"])
def test_nine_dqn_updates_match_stable_baselines3(record_property, n_step):
    errors = dqn_errors(n_step=n_step)
    record_property("largest_errors", errors)
    assert errors[0] < 1e-4 and errors[1] < 1e-4


@pytest.mark.parametrize(
    "fault",
    [
        {"next_action": phases.online_greedy},
        {"critic_loss": ops.half_mse},
        {"settings": {"target_period": 3}},
        {"settings": {"max_grad_norm": 1e6}},
    ],
    ids=["double", "loss", "period", "clip"],
)
def test_the_dqn_comparison_catches_a_planted_fault(fault):
    assert dqn_errors(**fault)[0] > 1e-4


# REDQ


class Joined(nn.Sequential):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


class Split(nn.Sequential):
    def forward(self, obs):
        mean, log_std = super().forward(obs).chunk(2, -1)
        return mean, log_std.exp()


def torchrl_redq(actor, critics, targets):
    pytest.importorskip("torchrl")
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import REDQLoss

    def operators(modules):
        return [ValueOperator(module, ["observation", "action"]) for module in modules]

    policy = ProbabilisticActor(
        TensorDictModule(actor, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
    )
    loss = REDQLoss(policy, operators(critics), loss_function="l2", alpha_init=0.5, target_entropy=-2)
    loss.make_value_estimator(gamma=0.99)
    loss.target_qvalue_network_params.data.update_(TensorDict.from_modules(*operators(targets)).data)

    def losses(row):
        done = row.terminated[:, None]
        after = {"observation": row.next_obs, "reward": row.reward[:, None], "done": done, "terminated": done}
        return loss(TensorDict({"observation": row.obs, "action": unit(row.action), "next": after}, [ROWS]))

    return losses


def redq_error(monkeypatch, draws, **parts):
    """The largest difference in the losses and the entropy, over 3 batches and their subsets."""
    actor = Split(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4))
    critics, targets = (
        [Joined(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1)) for _ in range(10)] for _ in range(2)
    )
    agent = agents.redq(OBSERVATIONS, ACTIONS, hidden=(16,), policy_delay=1, **parts)
    # TorchRL takes both losses at the same weights, so nothing may move between them.
    state, data = agent.init(KEY, lr=0, tau=0, alpha=0.5), make_data()
    state = state._replace(
        variables=state.variables | {"actor": variables_of(actor), "critic": stacked(critics)},
        targets={"critic": stacked(targets)},
    )
    losses, orders, permutation = torchrl_redq(actor, critics, targets), [], random.permutation
    monkeypatch.setattr(random, "permutation", lambda *args: orders.append(permutation(*args)) or orders[-1])
    monkeypatch.setattr(torch, "randperm", lambda size: orders[-1])
    ours, theirs = [], []
    for index in range(3):
        state = agent.train_step(state, tree.take(data, [index]))
        replay_noise(monkeypatch, [torch.stack(draws()[-2:][::-1])])
        out = losses(tree.take(data, index))
        ours.append([state.metrics[name] for name in ("critic_loss", "actor_loss", "entropy")])
        # TorchRL averages over the 10 critics, where we sum.
        theirs.append([10 * out["loss_qvalue"], out["loss_actor"], -out["action_log_prob_actor"].mean()])
    return distance(ours, theirs)


@pytest.mark.filterwarnings("ignore:No target network updater")
class TestRedq:
    def test_its_losses_match_torchrl(self, monkeypatch, draws, record_property):
        error = redq_error(monkeypatch, draws)
        record_property("largest_errors", error)
        assert error < 1e-4

    @pytest.mark.parametrize(
        "fault",
        [{"subset_size": 10}, {"reduction": ops.mean}, {"actor_objective": phases.soft_objective()}],
        ids=["subset", "reduction", "objective"],
    )
    def test_the_comparison_catches_a_planted_fault(self, monkeypatch, draws, fault):
        assert redq_error(monkeypatch, draws, **fault) > 1e-4
