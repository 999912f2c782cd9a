import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops, optim, random, tree
from functional_rl.agents import cql, edac, iql, sac_n, td3_bc
from functional_rl.nets.combinators import combine, parameter
from functional_rl.samples import as_rows, observed

KEY = frl.key(0)
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
RECIPES = [td3_bc, iql, cql, sac_n, edac]


def small(recipe, actions=ACTIONS, **parts):
    return recipe(OBSERVATIONS, actions, **{"hidden": (8,), "optimizer": optim.sgd(), **parts})


def make_batch(agent, rows=6):
    x = random.normal(KEY, (agent.updates_per_call, rows, 10))
    return frl.Transition(x[..., :3], x[..., 3:5].tanh(), x[..., 5], x[..., 6] > 0.7, x[..., 7:])


def scaled(fn):
    """The critic `weight * fn(obs, action)`, whose weight starts at 1."""
    return combine({"weight": parameter((), 1.0)}, lambda calls, *inputs: calls["weight"]() * fn(*inputs))


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_actions_at_the_bounds_give_finite_losses_and_weights(recipe):
    agent = small(recipe)
    batch = make_batch(agent)
    state = agent.train_step(agent.init(KEY), batch._replace(action=batch.action.sign()))
    assert all(x.isfinite().all() for x in tree.leaves(state))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_units_of_the_actions_do_not_matter(recipe):
    unit, wide = small(recipe), small(recipe, Box(0, 10, (2,)))
    batch = make_batch(unit)
    assert_close(
        wide.train_step(wide.init(KEY, lr=0.01), batch._replace(action=5 + 5 * batch.action)),
        unit.train_step(unit.init(KEY, lr=0.01), batch),
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("actions", [Discrete(3), Box(-np.inf, np.inf, (2,))])
def test_actions_must_be_continuous_and_bounded(recipe, actions):
    with pytest.raises(frl.InputError, match="action space"):
        recipe(OBSERVATIONS, actions)


@pytest.mark.parametrize(
    ("recipe", "critics", "layers", "own"),
    [
        (td3_bc, 2, 3, {"q_weight": 2.5, "target_noise": 0.2, "target_noise_clip": 0.5}),
        (iql, 2, 3, {"expectile": 0.7, "advantage_scale": 3.0}),
        (cql, 2, 4, {"conservative_weight": 5.0, "actor_lr": 1e-4, "alpha": 1.0, "target_entropy": -2}),
        (sac_n, 10, 4, {"alpha": 1.0, "target_entropy": -2}),
        (edac, 10, 4, {"diversity_weight": 1.0, "alpha": 1.0, "target_entropy": -2}),
    ],
)
def test_defaults(recipe, critics, layers, own):
    agent = recipe(OBSERVATIONS, ACTIONS)
    state = agent.init(KEY)
    assert agent.learns_from == "dataset"
    assert tree.map(float, state.settings) == pytest.approx({"lr": 3e-4, "gamma": 0.99, "tau": 0.005, **own})
    assert state.variables["critic"].params[f"{layers - 1}.weight"].shape == (critics, 256, 1)


def test_td3_bc_acts_on_standardised_observations():
    agent, plain = small(td3_bc), small(frl.agents.td3)
    batch = make_batch(agent)
    batch = batch._replace(obs=100 + batch.obs * torch.tensor([1.0, 0.01, 0.0]))
    state, obs = observed(agent, agent.init(KEY), batch), as_rows(batch).obs
    # The far row shows that nothing is clipped.
    asked = torch.cat([obs, obs[:1] + 0.2])
    wanted = (asked - obs.double().mean(0).float()) / (obs.std(0, correction=0) + 1e-3)
    assert_close(agent.act(state, asked), plain.act(state, wanted))


def test_td3_bc_only_clones_where_the_critic_is_zero():
    agent = small(td3_bc, critic=scaled(lambda obs, action: 0 * action[:, 0]))
    state, batch = agent.init(KEY), make_batch(agent)
    after = agent.train_step(state, batch)
    cloning = ops.mse(agent.act(state, batch.obs[-1]), batch.action[-1]).mean()
    assert_close(after.metrics["actor_loss"], cloning)
    assert all(x.isfinite().all() for x in tree.leaves(after))


def test_iql_caps_a_weight_that_overflows():
    agent = small(iql, critic=scaled(lambda obs, action: 1e4 + 0 * action[:, 0]))
    state, batch = agent.init(KEY, lr=0), make_batch(agent)
    log_prob = torch.distributions.Normal(agent.act(state, batch.obs[0]), 1).log_prob(batch.action[0]).sum(1)
    assert_close(agent.train_step(state, batch).metrics["actor_loss"], -100 * log_prob.mean())


def test_only_iqls_actor_slows_down_along_a_cosine():
    decaying, steady = small(iql, decay_updates=3), small(iql)
    state, batch = decaying.init(KEY, lr=0.1), make_batch(steady)
    for share in (1.0, 0.75, 0.25, 0.0, 0.0):
        after, full = decaying.train_step(state, batch), steady.train_step(state, batch).variables
        actor = tree.map(lambda old, new, k=share: old.lerp(new, k), state.variables["actor"], full["actor"])
        assert_close(after.variables, {**full, "actor": actor})
        state = after


def test_cql_samples_the_whole_range_at_its_density():
    seen = []

    def flat(obs, action):
        seen.append(torch.func.debug_unwrap(action))
        return 0 * action[:, 0]

    # So narrow a policy has so high a density that only the uniform samples count.
    actor = combine(
        {"x": parameter(())}, lambda calls, obs: (calls["x"]() + 0 * obs[:, :2], 0 * obs[:, :2] - 20)
    )
    agent = small(cql, actor=actor, critic=scaled(flat))
    batch = make_batch(agent, 50)
    after = agent.train_step(agent.init(KEY, conservative_weight=1), batch._replace(reward=0 * batch.reward))
    assert after.metrics["critic_loss"].item() / 2 - math.log(10) == pytest.approx(1.3863, abs=1e-4)
    uniform = max(seen, key=len)[50:550]
    assert (uniform.amin(0) < -0.95).all() and (uniform.amax(0) > 0.95).all() and uniform.abs().max() <= 1


def test_cqls_penalty_does_not_move_the_actor():
    agent = small(cql)
    actors = []
    for weight in (0, 100):
        state = agent.init(KEY, lr=0, actor_lr=0.1, conservative_weight=weight)
        actors.append(agent.train_step(state, make_batch(agent)).variables["actor"])
    assert_close(*actors, rtol=0, atol=0)
    assert not actors[0].params["0.weight"].equal(state.variables["actor"].params["0.weight"])


@pytest.mark.parametrize("lowest", range(5))
def test_sac_n_takes_the_minimum_of_all_critics_for_the_target_and_the_actor(lowest):
    agent = small(sac_n, num_critics=5, critic=scaled(lambda obs, action: 1 + 0 * action[:, 0]))
    state, batch = agent.init(KEY, lr=0, alpha=0, gamma=0.5), make_batch(agent)
    values = torch.arange(2.0, 7.0).roll(lowest)
    critics = {"critic": tree.map(lambda _: values, state.variables["critic"])}
    state = state._replace(variables={**state.variables, **critics}, targets=critics)
    metrics = agent.train_step(state, batch).metrics
    target = batch.reward + 0.5 * 2 * ~batch.terminated
    assert_close(metrics["critic_loss"], (values.unsqueeze(1) - target).square().mean(1).sum())
    assert metrics["actor_loss"] == -2


def penalty_by_loops(params, rows, pairs=itertools.permutations, detach_one=False):
    params, slopes = tree.map(lambda x: x.double().requires_grad_(), params), []
    for own in (tree.take(params, i) for i in range(len(params["0.bias"]))):
        action = rows.action.double().requires_grad_()
        hidden = (torch.cat([rows.obs, action], 1) @ own["0.weight"] + own["0.bias"]).tanh()
        value = hidden @ own["1.weight"] + own["1.bias"]
        slopes += torch.autograd.grad(value.sum(), action, create_graph=True)
    total = 0
    for one, other in pairs(slopes, r=2):
        total += cosine_similarity(one, other.detach() if detach_one else other).mean() / (len(slopes) - 1)
    grads = torch.autograd.grad(total, list(params.values()), materialize_grads=True)
    return total.detach(), dict(zip(params, grads, strict=True))


def edac_error(size, transform=lambda fn: fn, **fault):
    """The gap from the loops of what `diversity_weight` adds to the critics' loss and step."""
    agent = small(edac, num_critics=size, critic=frl.nets.mlp(5, (8,), 1, activation=torch.tanh))
    batch, step = make_batch(agent), transform(agent.train_step)
    states = [agent.init(KEY, lr=1, diversity_weight=weight) for weight in (0, 0.5)]
    without, within = (step(state, batch) for state in states)
    moved = tree.map(torch.sub, without.variables["critic"].params, within.variables["critic"].params)
    got = within.metrics["critic_loss"] - without.metrics["critic_loss"], moved
    wanted = penalty_by_loops(states[0].variables["critic"].params, as_rows(batch), **fault)
    gaps = tree.map(lambda x, y: (2 * x - y).flatten(), got, wanted)
    return float(torch.cat(tree.leaves(gaps)).abs().max())


# 6 is also the number of rows.
@pytest.mark.parametrize(("size", "transform"), [(2, lambda fn: fn), (6, lambda fn: fn), (3, frl.jit)])
def test_edacs_penalty_and_its_gradient_match_a_double_loop(record_property, size, transform):
    record_property("error", error := edac_error(size, transform))
    assert error < 2e-5


@pytest.mark.parametrize(
    "fault",
    [
        {"pairs": lambda x, r: itertools.product(x, x)},
        {"pairs": itertools.combinations},
        {"detach_one": True},
    ],
    ids=["diagonal kept", "unordered pairs", "detached gradients"],
)
def test_the_comparison_with_the_loop_catches(fault):
    assert edac_error(3, **fault) > 1e-2


def test_edac_stays_finite_where_critics_ignore_the_action():
    agent = small(edac, num_critics=3, critic=scaled(lambda obs, action: (action[:, 0] - 2).relu()))
    assert all(x.isfinite().all() for x in tree.leaves(agent.train_step(agent.init(KEY), make_batch(agent))))


def test_edac_needs_two_critics():
    with pytest.raises(frl.InputError, match="at least 2 critics"):
        small(edac, num_critics=1)
