"""What sets SAC, REDQ, DroQ, TQC and CrossQ apart, on inputs whose answers are known."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops, optim, phases, random, tree
from functional_rl.agents import crossq, droq, redq, sac, tqc
from functional_rl.nets import perceptron
from functional_rl.testing import assert_finite, assert_trees_close, assert_trees_equal

KEY = frl.key(0)
OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
RECIPES = [sac, redq, droq, tqc, crossq]


def small(recipe, actions=ACTIONS, **parts):
    return recipe(OBSERVATIONS, actions, **{"hidden": (8,), "policy_delay": 1, **parts})


def make_batch(updates=1, rows=6, key=KEY):
    x = random.normal(key, (updates, rows, 10))
    return frl.Transition(x[..., :3], x[..., 3:5].tanh(), x[..., 5], x[..., 6] > 0.7, x[..., 7:])


def endless(batch):
    return batch._replace(reward=0 * batch.reward, terminated=batch.terminated & False)


def constant(*values):
    """A network that answers its one parameter, whatever it is shown."""

    def forward(variables, inputs, key, training):
        return variables.params["value"].expand(len(inputs[0]), -1), {}

    return frl.Network(lambda key: frl.Variables({"value": torch.tensor(values)}, {}), forward)


def with_critics(state, values):
    """Give constant critics and their targets one row of `values` each."""
    critics = frl.Variables({"value": values}, {})
    return state._replace(variables=state.variables | {"critic": critics}, targets={"critic": critics})


def optimizer_steps(state):
    return {
        name: {int(n) for x in tree.leaves(own) if not x.is_floating_point() for n in x.flatten()}
        for name, own in state.optimizers.items()
    }


# Defaults


@pytest.mark.parametrize(
    ("recipe", "critics", "widths", "delay", "lr", "run"),
    [
        (sac, 2, [256, 256, 1], 1, 3e-4, {}),
        (redq, 10, [256, 256, 1], 20, 3e-4, {"utd": 20, "warmup": 5000}),
        (droq, 2, [256, 256, 1], 20, 3e-4, {"utd": 20, "warmup": 5000}),
        (tqc, 5, [512, 512, 512, 25], 1, 3e-4, {}),
        (crossq, 2, [2048, 2048, 1], 3, 1e-3, {"warmup": 5000}),
    ],
)
def test_the_defaults_are_the_papers(monkeypatch, recipe, critics, widths, delay, lr, run):
    # Only shapes matter here, and millions of draws are slow.
    monkeypatch.setattr(random, "uniform", lambda key, shape, *bounds: torch.empty(shape))
    agent = recipe(OBSERVATIONS, ACTIONS, optimizer=optim.sgd())
    variables = agent.init(KEY).variables

    def biases(name):
        return [list(x.shape) for path, x in sorted(variables[name].params.items()) if path.endswith("bias")]

    assert biases("critic") == [[critics, width] for width in widths]
    assert biases("actor") == [[256], [256], [4]]
    assert (agent.updates_per_call, agent.settings["lr"].default, agent.run_defaults) == (delay, lr, run)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_the_target_entropy_counts_every_action_entry(recipe, shape):
    assert small(recipe, Box(-1, 1, shape)).settings["target_entropy"].default == -6


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("space", "message"), [(Box(0, np.inf, (2,)), "finite"), (Discrete(2), "continuous")]
)
def test_unusable_actions_are_refused_at_construction(recipe, space, message):
    with pytest.raises(frl.InputError, match=message):
        small(recipe, space)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (redq, {"subset_size": 11}, "subset_size"),
        (redq, {"subset_size": 0}, "subset size"),
        (droq, {"dropout": 1.0}, "dropout"),
        (tqc, {"dropped_quantiles": 25}, "num_quantiles"),
        (tqc, {"dropped_quantiles": -1}, "dropped_quantiles"),
        (crossq, {"renorm_warmup": -1}, "renorm_warmup"),
    ],
)
def test_an_impossible_argument_is_refused_at_construction(recipe, options, message):
    with pytest.raises(frl.InputError, match=message):
        small(recipe, **options)


# The policy and its temperature


def test_the_action_scale_changes_nothing_that_is_learned():
    unit, wide, batch = small(sac), small(sac, Box(0, 16, (2,))), make_batch()
    state = unit.train_step(unit.init(KEY), batch)
    assert_trees_close(wide.train_step(wide.init(KEY), batch._replace(action=8 + 8 * batch.action)), state)
    assert_close(wide.act(state, batch.obs[0], KEY), 8 + 8 * unit.act(state, batch.obs[0], KEY))


def test_a_saturated_policy_has_the_exact_density_and_finite_gradients(monkeypatch):
    agent, batch = small(sac, actor=constant(20.0, -20.0, 0.0, 0.0)), make_batch()
    monkeypatch.setattr(random, "normal", lambda key, shape: torch.zeros(shape))
    state = agent.train_step(agent.init(KEY), batch._replace(action=batch.action.sign()))
    assert state.metrics["entropy"].item() == pytest.approx(-2 * 37.6948, abs=1e-3)
    assert_finite(state)


@pytest.mark.parametrize("target", [-5.0, 5.0])
def test_log_alpha_descends_the_excess_entropy(target):
    agent = small(sac, optimizer=optim.sgd())
    first = agent.train_step(agent.init(KEY, lr=0.1, alpha=0.5, target_entropy=target), make_batch())
    expected = 0.5 * math.exp(-0.1 * (first.metrics["entropy"].item() - target))
    assert first.metrics["temperature"] == 0.5
    assert agent.train_step(first, make_batch()).metrics["temperature"].item() == pytest.approx(expected)


@pytest.mark.parametrize("recipe", [sac, crossq])
def test_a_fixed_temperature_has_nothing_to_train(recipe):
    state = small(recipe, learn_temperature=False).init(KEY, alpha=0.2)
    assert set(state.variables) == {"actor", "critic"} and "target_entropy" not in state.settings


# Schedules


@pytest.mark.parametrize("recipe", [redq, droq])
def test_twenty_critic_updates_use_their_own_rows_and_share_one_actor_update(recipe):
    agent = recipe(OBSERVATIONS, ACTIONS, hidden=(8,), critic=constant(0.0), optimizer=optim.sgd())
    batch = make_batch(20)
    state = agent.train_step(agent.init(KEY, lr=0.05, gamma=0, tau=0.25), batch)
    value = target = 0.0
    for rewards in batch.reward:
        value += 0.05 * 2 * (rewards.mean().item() - value)
        target += 0.25 * (value - target)
    for got, expected in ((state.variables, value), (state.targets, target)):
        assert got["critic"].params["value"].unique().tolist() == pytest.approx([expected], abs=1e-6)


@pytest.mark.parametrize("recipe", [redq, droq, crossq])
def test_the_actor_and_the_temperature_step_once_per_call(recipe):
    agent = small(recipe, policy_delay=3)
    state = agent.train_step(agent.init(KEY), make_batch(3))
    assert optimizer_steps(state) == {"critic": {3}, "actor": {1}, "temperature": {1}}


# Ensembles


def test_redq_draws_two_distinct_critics_anew_for_each_update():
    seen = []

    def reduction(values, key):
        seen.append(frozenset(values[:, 0].tolist()))
        return values.amin(0)

    agent = small(redq, critic=constant(0.0), num_critics=3, policy_delay=20, reduction=reduction)
    agent.train_step(with_critics(agent.init(KEY, lr=0), torch.arange(3.0)[:, None]), make_batch(20))
    assert len(seen) == 20 and set(seen) == {frozenset(pair) for pair in ([0, 1], [0, 2], [1, 2])}


@pytest.mark.parametrize(("recipe", "climbed"), [(sac, 1.0), (redq, 2.0), (droq, 2.0)])
def test_targets_take_the_minimum_and_the_actor_its_own_reduction(recipe, climbed):
    agent, batch = small(recipe, critic=constant(0.0), num_critics=2), endless(make_batch())
    state = with_critics(agent.init(KEY, lr=0, alpha=0, gamma=0.5), torch.tensor([[1.0], [3.0]]))
    assert_close(agent.td_error(state, batch), torch.full((1, 6), (0.5 + 2.5) / 2))
    assert agent.train_step(state, batch).metrics["actor_loss"] == -climbed


def test_tqc_truncates_the_pooled_target_and_not_the_actors_value():
    agent = small(tqc, critic=constant(0.0, 0.0, 0.0), num_critics=2, dropped_quantiles=1)
    atoms, batch = torch.tensor([[1.0, 2, 3], [10, 20, 30]]), endless(make_batch())
    state = with_critics(agent.init(KEY, lr=0, alpha=0, gamma=1), atoms)
    # The atoms 1, 2, 3 and 10 stay, with mean 4, against the members' means of 2 and 20.
    assert_close(agent.td_error(state, batch), torch.full((1, 6), (2 + 16) / 2))
    assert agent.train_step(state, batch).metrics["actor_loss"] == -11


def test_droq_draws_a_mask_for_each_member_in_the_target_the_critic_and_the_actor_step(monkeypatch):
    rates, drop = [], perceptron.drop
    monkeypatch.setattr(perceptron, "drop", lambda x, key, rate: rates.append(rate) or drop(x, key, rate))
    spreads = []

    def reduction(values, key):
        spreads.append((values[0] - values[1]).abs().max())
        return values.amin(0)

    agent = small(droq, dropout=0.5, reduction=reduction, actor_objective=phases.soft_objective(reduction))
    state, batch = agent.init(KEY, lr=0), make_batch()
    twins = tree.take(state.variables["critic"], [0, 0])
    state = state._replace(variables=state.variables | {"critic": twins}, targets={"critic": twins})
    agent.train_step(state, batch)
    assert rates == [0.5] * 3 and len(spreads) == 2 and all(spread > 0.01 for spread in spreads)
    agent.value(state, batch.obs[0], batch.action[0])
    assert len(rates) == 3


def test_droq_normalises_its_critics_and_not_its_actor():
    variables = small(droq).init(KEY).variables
    assert "0.scale" in variables["critic"].params and "0.scale" not in variables["actor"].params


# CrossQ


def test_crossq_normalises_both_ends_as_one_batch_and_keeps_no_target():
    agent, batch = small(crossq), make_batch()
    batch = batch._replace(next_obs=batch.next_obs + 10)
    state = agent.train_step(agent.init(KEY), batch)
    both, buffers = torch.cat([batch.obs[0], batch.next_obs[0]]), state.variables["critic"].buffers
    assert_close(buffers["0.input_mean"][:, :3], (0.01 * both.mean(0)).expand(2, 3))
    assert_close(buffers["0.input_variance"][:, :3], (0.99 + 0.01 * both.var(0)).expand(2, 3))
    assert buffers["0.input_count"].tolist() == [1, 1] and state.targets == {}


def test_crossq_statistics_move_only_in_their_own_networks_step():
    agent, row = small(crossq), tree.take(make_batch(), 0)
    start = agent.init(KEY)
    middle = agent.train_step.update(start, row)
    end = agent.train_step.finish(middle, row)
    assert_trees_equal(middle.variables["actor"], start.variables["actor"])
    assert_trees_equal(end.variables["critic"], middle.variables["critic"])
    assert_close(end.variables["actor"].buffers["0.input_mean"], 0.01 * row.obs.mean(0))


def test_crossq_takes_no_gradient_through_its_target():
    agent = small(crossq, critic=constant(2.0), optimizer=optim.sgd())
    state = agent.train_step(agent.init(KEY, lr=0.5, gamma=0.5, alpha=0), endless(make_batch()))
    assert state.variables["critic"].params["value"].flatten().tolist() == [1.5, 1.5]


def test_crossq_trains_and_acts_on_a_single_row():
    agent, batch = small(crossq), make_batch(rows=1)
    state = agent.train_step(agent.init(KEY), batch)
    assert_finite(state)
    obs = make_batch().obs[0]
    assert_close(agent.act(state, obs[:1]), agent.act(state, obs)[:1])


# What replay adds to a batch


@pytest.mark.parametrize("recipe", RECIPES)
def test_importance_weights_scale_each_rows_critic_loss(recipe):
    agent, batch = small(recipe), make_batch(rows=2)
    state = agent.init(KEY)

    def loss(weight):
        weighted = batch._replace(weight=torch.tensor([weight]) if weight else ())
        return agent.train_step.update(state, tree.take(weighted, 0)).metrics["critic_loss"]

    first, second = loss([1.0, 0.0]), loss([0.0, 1.0])
    assert abs(first - second) > 1e-3
    assert_close(loss(None), first + second)
    assert_close(loss([0.25, 2.0]), 0.25 * first + 2 * second)


@pytest.mark.parametrize("recipe", RECIPES)
def test_td_errors_follow_endings_time_limits_and_n_step_returns(recipe):
    agent = small(recipe, critic=constant(*[10.0] * (3 if recipe is tqc else 1)), policy_delay=2)
    rows = {
        "reward": [1.0, 1, 1, 1],
        "later_rewards": [[0.0, 0], [2, 0], [2, 4], [2, 4]],
        "steps": [1, 2, 3, 3],
        "terminated": [False, False, False, True],
        "truncated": [True, True, False, True],
    }
    batch = make_batch(2, 4)._replace(**{name: torch.tensor([x, x[::-1]]) for name, x in rows.items()})
    expected = 10 - torch.tensor([1 + 5, 2 + 2.5, 3 + 1.25, 3])
    errors = agent.td_error(agent.init(KEY, gamma=0.5, alpha=0), batch)
    assert_close(errors, torch.stack([expected, expected.flip(0)]))


def test_crossq_takes_a_random_subset_as_its_reduction():
    agent = small(crossq, num_critics=3, reduction=ops.random_subset(3))
    usual = small(crossq, num_critics=3)
    assert_trees_equal(*(x.train_step(x.init(KEY), make_batch()) for x in (agent, usual)))
