import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import optim, random, tree
from functional_rl._base import torch_internals
from functional_rl._compiler import program

AGENT = frl.agents.td3(
    Box(-9, 9, (3,)), Box(0, 4, (2,)), hidden=(8,), optimizer=optim.clipped(optim.adam(), 1.0)
)
MANY = frl.population(AGENT)
KEYS = frl.split(frl.key(0), 3)
SETTINGS = {"lr": [1e-3, 3e-3, 1e-2], "gamma": [0.5, 0.9, 0.99], "tau": [0.01, 0.1, 0.3]}


def batches(keys, rows=5):
    x = random.normal(frl.fold_in(keys, 1), (2, rows, 10))
    return frl.Transition(x[..., :3], 4 * x[..., 3:5].sigmoid(), x[..., 5], x[..., 6] > 1, x[..., 7:])


def assert_same(actual, expected, tolerance=0.0):
    assert_close(tree.named_leaves(actual), tree.named_leaves(expected), atol=tolerance, rtol=0)


def alone(member):
    return AGENT.init(KEYS[member], **{name: values[member] for name, values in SETTINGS.items()})


# Equal sizes would hide an axis that is guessed from its length.
@pytest.mark.parametrize(("size", "rows"), [(3, 5), (2, 2), (1, 1)])
def test_a_population_equals_a_loop(size, rows):
    states, data = tree.take(MANY.init(KEYS, **SETTINGS), slice(size)), batches(KEYS[:size], rows)
    loop = [alone(i) for i in range(size)]
    assert_same(states, tree.stack(loop))
    for _ in range(2):
        states = MANY.train_step(states, data)
        loop = [AGENT.train_step(state, tree.take(data, i)) for i, state in enumerate(loop)]
    assert_same(states, tree.stack(loop), 1e-5)
    obs = data.obs[:, 0]
    for i, state in enumerate(loop):
        assert_close(MANY.act(states, obs)[i], AGENT.act(state, obs[i]))
        assert_close(MANY.act(states, obs, KEYS[:size])[i], AGENT.act(state, obs[i], KEYS[i]))
        assert_close(MANY.td_error(states, data)[i], AGENT.td_error(state, tree.take(data, i)))


def test_a_plain_function_works_as_the_train_step():
    plain = frl.population(dataclasses.replace(AGENT, train_step=lambda s, b: AGENT.train_step(s, b)))
    states, data = MANY.init(KEYS), batches(KEYS)
    assert_same(plain.train_step(states, data), MANY.train_step(states, data))


def test_a_member_does_not_depend_on_its_position_or_neighbours():
    states, data = MANY.init(KEYS, **SETTINGS), batches(KEYS)
    expected = tree.take(MANY.train_step(states, data), 0)
    others = frl.split(frl.key(1), 3)
    moved = tree.put((MANY.init(others, lr=0.5), batches(others)), 2, tree.take((states, data), 0))
    assert_same(tree.take(MANY.train_step(*moved), 2), expected)


def test_a_nan_stays_inside_its_member():
    states, data = MANY.init(KEYS), batches(KEYS)
    expected = MANY.train_step(states, data)
    result = MANY.train_step(states, data._replace(reward=tree.put(data.reward, 1, torch.nan)))
    assert result.metrics["critic_loss"].isnan().tolist() == [False, True, False]
    assert_same(tree.take(result, [0, 2]), tree.take(expected, [0, 2]))


def test_a_step_leaves_its_inputs_and_the_global_generator_alone():
    generator = torch.get_rng_state()
    arguments = MANY.init(KEYS), batches(KEYS)
    before = tree.map(torch.clone, arguments)
    assert_same(MANY.train_step(*arguments), MANY.train_step(*arguments))
    assert_same(arguments, before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_new_settings_do_not_recompile(compiles):
    step, data = frl.jit(MANY.train_step), batches(KEYS)
    for settings in ({}, SETTINGS, {"lr": 0.1, "target_noise": 0}):
        states = MANY.init(KEYS, **settings)
        assert_same(
            step(step(states, data), data), MANY.train_step(MANY.train_step(states, data), data), 1e-6
        )
    assert len(compiles) == 1


def test_the_graph_does_not_grow_with_the_population(monkeypatch):
    nodes, compile_graph = [], program.compile_graph

    def count(graph, *args, **kwargs):
        nodes.append(len(graph.nodes))
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(program, "compile_graph", count)
    monkeypatch.setattr(program, "fills_threads", lambda members: False)
    totals = []
    for size in (2, 64):
        keys = frl.split(frl.key(0), size)
        with torch_internals.without_vmap_fallback():
            frl.jit(MANY.train_step)(MANY.init(keys), batches(keys))
        totals.append(sum(nodes))
        nodes.clear()
    assert totals[0] == totals[1] > 0


def test_a_step_runs_on_the_meta_device():
    keys, states, data = tree.map(lambda x: x.to("meta"), (KEYS, MANY.init(KEYS), batches(KEYS)))
    states = MANY.train_step(states, data)
    assert all(leaf.is_meta for leaf in tree.leaves((states, MANY.act(states, data.obs[:, 0], keys))))


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5), (0.5,) * 3, np.full(3, 0.5), torch.full((3,), 0.5)])
def test_a_setting_is_one_number_or_one_per_member(lr):
    assert MANY.init(KEYS, lr=lr).settings["lr"].tolist() == [0.5] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MANY.init(frl.key(0)), "one key per member"),
        (lambda: MANY.init(KEYS[:0]), "one key per member"),
        (lambda: MANY.init(KEYS, lr=[0.1, 0.2]), "lr has 2 values for 3 members"),
        (lambda: MANY.init(KEYS, gamma=[0.1, 0.2, 1.5]), "gamma must be"),
        (lambda: MANY.train_step(MANY.init(KEYS), batches(KEYS[0])), r"lead with \[3\]"),
        (lambda: MANY.train_step(MANY.init(KEYS[:2]), batches(KEYS[0])), "reward must have shape"),
        (lambda: MANY.train_step(alone(0), batches(KEYS)), "leading axis"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()
