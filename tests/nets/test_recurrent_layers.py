"""torch's recurrent layers under our transforms, against the modules themselves in a loop."""

import functools

import pytest
import torch
from torch import nn

import functional_rl as frl
from functional_rl import testing
from functional_rl._base import torch_internals
from functional_rl._compiler import program

LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 4),
    "deep LSTM": lambda: nn.LSTM(3, 4, 3, batch_first=True, bidirectional=True, proj_size=2),
    "LSTM without biases": lambda: nn.LSTM(3, 4, 2, bias=False, proj_size=3),
    "GRU": lambda: nn.GRU(3, 4),
    "deep GRU": lambda: nn.GRU(3, 4, 2, batch_first=True, bidirectional=True),
    "RNN": lambda: nn.RNN(3, 4, 2),
    "RNN with ReLU": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "LSTMCell": lambda: nn.LSTMCell(3, 4),
    "GRUCell": lambda: nn.GRUCell(3, 4, bias=False),
    "RNNCell": lambda: nn.RNNCell(3, 4),
}


def score(outputs):
    return sum(x.sin().sum() for x in frl.tree.leaves(outputs))


def check(name, transform, batched=True):
    modules = [LAYERS[name]() for _ in range(3)]
    network = frl.ensemble(modules)
    x = frl.random.normal(frl.key(0), (2, *[5] * ("Cell" not in name), *[2] * batched, 3))
    with torch.no_grad():
        starts = [modules[0](row) for row in x]
    starts = frl.tree.stack([start if "Cell" in name else start[1] for start in starts])

    def loss(params, x, start):
        outputs = network.apply(frl.Variables(params, {}), x, start)
        return score(outputs), outputs

    # The outer axis is a population's.
    params = frl.tree.stack([network.init(frl.key(0)).params] * 2)
    with torch_internals.without_vmap_fallback():
        (gradients, of_x), outputs = transform(frl.tree.vmap(torch.func.grad(loss, (0, 1), True)))(
            params, x, starts
        )
    for row, own in enumerate(x.clone().requires_grad_().unbind()):
        expected = [module(own, frl.tree.take(starts, row)) for module in modules]
        named = [dict(module.named_parameters()) for module in modules]
        *of_weights, wanted = torch.autograd.grad(score(expected), [*frl.tree.leaves(named), own])
        found = iter(of_weights)
        of_weights = frl.tree.stack(frl.tree.map(lambda _, found=found: next(found), named))
        got = frl.tree.take((outputs, gradients, of_x), row)
        testing.assert_trees_close(got, (frl.tree.stack(expected), of_weights, wanted))


@pytest.mark.parametrize("transform", [lambda fn: fn, frl.jit], ids=["eager", "traced"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow_unless("^(?!deep.*traced)")
def test_an_ensemble_equals_a_loop_in_outputs_and_gradients(name, transform):
    check(name, transform)


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_an_input_without_a_batch_axis(name):
    check(name, lambda fn: fn, batched=False)


@pytest.mark.parametrize("name", ["LSTM", pytest.param("deep GRU", marks=pytest.mark.slow)])
def test_compiled_code_equals_the_loop(name):
    check(name, frl.jit)


def test_what_is_compiled_does_not_grow_with_the_sequence(monkeypatch):
    sizes, compile_graph = {5: [], 500: []}, program.compile_graph
    network = frl.ensemble(lambda: nn.LSTM(3, 4, 2), 2)
    for steps, seen in sizes.items():

        def noted(seen, graph, *args, **kwargs):
            seen.append(len(graph.nodes))
            return compile_graph(graph, *args, **kwargs)

        monkeypatch.setattr(program, "compile_graph", functools.partial(noted, seen))
        gradient = frl.jit(torch.func.grad(lambda variables, x: score(network.apply(variables, x))))
        gradient(network.init(frl.key(0)), torch.ones(steps, 2, 3))
    assert sizes[5] == sizes[500] != []


def test_dropout_between_layers_follows_the_key():
    network = frl.ensemble(lambda: nn.GRU(3, 4, 2, dropout=0.5), 2)
    variables, x = network.init(frl.key(0)), torch.ones(5, 2, 3)
    plain, (_, first), (_, again), (_, other) = (
        network.apply(variables, x, key=k) for k in (None, *map(frl.key, (0, 0, 1)))
    )
    assert torch.equal(first, again) and not torch.equal(first[:, 1], other[:, 1])
    # The first layer's own state is before the dropout.
    assert torch.equal(first[:, 0], plain[1][:, 0])
