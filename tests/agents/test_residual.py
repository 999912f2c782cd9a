"""SimBa's network against SBX's, and FlashSAC against rsl_rl's SAC."""

import types

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from rsl_rl.algorithms import SAC
from rsl_rl.models import MLPModel, QMLPModel
from sbx.common.policies import SimbaContinuousCritic
from tensordict import TensorDict

import functional_rl as frl
from functional_rl import nets, random, testing, tree
from tests.run.toys import Crash, results, stopped, train

SPACE, ACTIONS, KEY = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,)), frl.key(0)


def test_simbas_network_and_its_gradient_match_sbx():
    theirs, ours = SimbaContinuousCritic([8, 8], output_dim=2), nets.simba_mlp(5, (8, 8), 2)
    obs, action = random.normal(KEY, (6, 5)).split([3, 2], 1)
    params = tree.map(lambda x: x + random.normal(KEY, x.shape) / 9, ours.init(KEY).params)

    def as_flax(params):
        def layer(name):
            return {
                {"weight": "kernel", "shift": "bias"}.get(n, n): x.numpy() for n, x in params[name].items()
            }

        parts = {"LayerNorm_0": "norm", "Dense_0": "wide", "Dense_1": "narrow"}
        blocks = {
            f"SimbaResidualBlock_{i}": {n: layer(f"{i}.{x}") for n, x in parts.items()} for i in range(2)
        }
        return {
            "params": {
                "Dense_0": layer("first"),
                "LayerNorm_0": layer("norm"),
                "Dense_1": layer("last"),
                **blocks,
            }
        }

    gradient, value = torch.func.grad_and_value(
        lambda x: ours.apply(frl.Variables(x, {}), obs, action).square().mean()
    )(params)
    expected = jax.value_and_grad(lambda x: (theirs.apply(x, obs.numpy(), action.numpy()) ** 2).mean())(
        as_flax(params)
    )
    tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), (value.numpy(), as_flax(gradient)), expected
    )


def flash_pairs(variables, module):
    """Our tensors beside views of theirs."""
    own, kept = variables.params["unit_norm"], variables.buffers
    linears, norms = (
        {"first": module.input_layer, "last": module.output_layer},
        {"first.norm": module.input_norm},
    )
    for i, block in enumerate(module.blocks):
        linears |= {f"{i}.wide": block.linear1, f"{i}.narrow": block.linear2}
        norms |= {f"{i}.wide.norm": block.norm1, f"{i}.narrow.norm": block.norm2}
    yield from ((own[name]["weight"], x.weight.data.T) for name, x in linears.items())
    yield from (
        (own["norm"]["scale"], module.output_norm.weight.data),
        (variables.params["bias"], module.output_layer.bias.data),
    )
    for name, x in norms.items():
        yield from ((own[name]["scale"], x.weight.data), (own[name]["shift"], x.bias.data))
        yield from ((kept[name]["mean"], x.running_mean), (kept[name]["variance"], x.running_var))


def test_flash_sac_matches_rsl_rl(monkeypatch):
    agent = frl.agents.flash_sac(SPACE, ACTIONS, hidden=(8, 8), num_atoms=11, optimizer=frl.optim.sgd())
    state = agent.init(KEY, lr=0.02, gamma=0.9, alpha=0.2)
    state = state._replace(targets=agent.init(frl.key(1)).targets)
    batch = testing.sample_batch(agent, state, SPACE, KEY, size=12)

    def observed(obs):
        return TensorDict({"all": obs}, [len(obs)])

    def model(kind, *sizes, **more):
        network = {"class_name": "ResidualMLP", "hidden_dim": 8}
        return kind(observed(batch.obs[0]), {"set": ["all"]}, "set", *sizes, network_cfg=network, **more)

    squashed = {"class_name": "SquashedGaussianDistribution", "std_range": (np.exp(-10), np.exp(2))}
    # They average the two critics' losses, and we sum them.
    rates = {"actor_learning_rate": 0.02, "critic_learning_rate": 0.04, "optimizer": "sgd", "init_alpha": 0.2}
    storage = types.SimpleNamespace(num_envs=1, num_slots=1)
    theirs = SAC(
        model(MLPModel, 2, distribution_cfg=squashed),
        [model(QMLPModel, 11, 2) for _ in range(2)],
        storage,
        num_bins=11,
        **rates,
    )
    theirs.train_mode()

    def paired(state):
        yield from flash_pairs(
            frl.Variables(*(x["body"] for x in state.variables["actor"])), theirs.actor.mlp
        )
        for i in range(2):
            yield from flash_pairs(tree.take(state.variables["critic"], i), theirs.critics[i].mlp)
            # A target's statistics are never read.
            own = flash_pairs(tree.take(state.targets["critic"], i), theirs.target_critics[i].mlp)
            kept = [*theirs.target_critics[i].buffers()]
            yield from (pair for pair in own if not any(pair[1] is x for x in kept))

    for ours, view in paired(state):
        view.copy_(ours)
    noise = random.normal(KEY, (12, 2))
    monkeypatch.setattr(random, "normal", lambda key, shape: noise)
    monkeypatch.setattr(torch, "randn_like", lambda x: noise.repeat(len(x) // 12, 1))
    after = agent.train_step(state, batch)
    for rows in (tree.take(batch, i) for i in range(2)):
        given = {
            "actions": rows.action,
            "rewards": rows.reward,
            "bootstrap_discounts": 0.9 * ~rows.terminated,
        }
        given = types.SimpleNamespace(
            observations=observed(rows.obs), next_observations=observed(rows.next_obs), **given
        )
        theirs._update_critics(given)
        theirs._update_target_critics()
    entropy = theirs._update_actor_and_alpha(given)["entropy"]
    testing.assert_trees_close(*map(list, zip(*paired(after), strict=True)), atol=2e-5)
    testing.assert_trees_close(after.metrics["entropy"], entropy)
    assert float(state.settings["target_entropy"]) == pytest.approx(theirs.target_entropy)


def test_flashs_network_keeps_its_norms_in_any_recipe():
    critic = nets.default_network(frl.spaces.Observations(SPACE), (8,), 3, body=nets.flash_mlp)
    agent = frl.agents.bootstrapped_dqn(SPACE, Discrete(3), critic=critic, num_critics=2)
    state = agent.init(KEY, lr=0.3)
    after = agent.train_step(state, testing.sample_batch(agent, state, SPACE, KEY))
    before, own = (x.variables["critic"].params["trained"]["unit_norm"] for x in (state, after))
    assert (own["0.wide"]["weight"] - before["0.wide"]["weight"]).abs().max() > 0.1
    torch.testing.assert_close(own["0.wide"]["weight"].norm(dim=1), torch.ones(2, 32))
    torch.testing.assert_close(
        torch.cat([*own["first.norm"].values()], 1).square().sum(1), torch.full((2,), 3.0)
    )


def test_held_noise_lasts_as_long_as_it_should():
    rule, policy = frl.exploration.held(4), frl.ops.Gaussian(torch.zeros(20_000, 1), torch.zeros(20_000, 1))
    carry, actions = rule.init_carry(policy, KEY), []
    for step in range(5):
        # It is the noise that is held, and not the action.
        action, _, carry = rule.choose(None, policy._replace(mean=policy.mean + step), carry, frl.key(step))
        actions.append(action - step)
    lengths = ((torch.cat(actions, 1) - actions[0]).abs() < 1e-6).sum(1)
    odds = torch.tensor([1, 1 / 4, 1 / 9, 1 / 16])
    assert (lengths.bincount()[1:5] / 20_000).tolist() == pytest.approx(
        (odds / odds.sum()).tolist(), abs=0.01
    )


@pytest.mark.parametrize(
    ("rewards", "divisor"), [([[1, -3], [2, 0]], float(np.std([1, -3, 2.5, 0]))), ([[10, 10], [5, 10]], 2.0)]
)
def test_replayed_rewards_are_divided_by_the_spread_or_a_fifth_of_the_largest_return(rewards, divisor):
    plain = frl.agents.ddpg(SPACE, ACTIONS, hidden=(4,))
    agent = frl.agents.normalize_rewards(plain, 2)
    state, flags = agent.init(KEY, gamma=0.5), torch.tensor([False, True])
    for reward in torch.tensor(rewards).float():
        state = agent.observe(state, frl.Transition((), (), reward, flags, (), flags & False))
    batch = testing.sample_batch(plain, state, SPACE, KEY)
    batch = batch._replace(later_rewards=batch.reward[..., None], steps=torch.full((1, 8), 2))
    scaled = batch._replace(reward=batch.reward / divisor, later_rewards=batch.later_rewards / divisor)
    testing.assert_trees_close(agent.train_step(state, batch), plain.train_step(state, scaled))
    testing.assert_trees_close(agent.td_error(state, batch), plain.td_error(state, scaled))


@pytest.mark.parametrize(
    "name", ["simba", "flash-sac", "oac", "pbac", "c51", "qr-dqn", "discrete-sac", "pqn"]
)
@pytest.mark.slow_unless("simba|c51|pqn")
def test_a_run_resumes_exactly(tmp_path, name):
    env = "frl/Pendulum-v1" if name in ("simba", "flash-sac", "oac", "pbac") else "CartPole-v1"
    options = {"rollout_steps": 3} if name == "pqn" else {"warmup": 8, "batch_size": 4, "utd": 0.5}
    options |= {"num_envs": 2, "env_kwargs": {"max_episode_steps": 4}}
    recipe = frl.Recipe(name, {"hidden": [4]})
    assert train(tmp_path / "whole", recipe, env, **options).state.step.all()
    with stopped(18, Crash):
        train(tmp_path / "pieces", recipe, env, **options)
    frl.resume(tmp_path / "pieces", quiet=True)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


def test_simbas_actor_keeps_its_rate_under_a_name_of_its_own():
    agent = frl.agents.simba(Box(-1, 1, (2,)), Box(-1, 1, (1,)), hidden=(4,), actor_rate="actor_lr")
    assert agent.settings["actor_lr"].default == agent.settings["lr"].default == 1e-4
