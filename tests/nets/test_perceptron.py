import pytest
import torch
from scipy import stats
from torch.nn import functional
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random
from functional_rl.nets import mlp, orthogonal_init

KEY = frl.key(0)
X = random.normal(frl.key(1), (6, 3))


@pytest.mark.parametrize("hidden", [(), (5,), (5, 4)])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_the_output_matches_torchs_layers(hidden, layer_norm, activation):
    net = mlp(3, hidden, 2, layer_norm=layer_norm, activation=activation)
    variables = frl.tree.map(lambda x: x + random.normal(KEY, x.shape), net.init(KEY))
    params, expected = variables.params, X
    for i, width in enumerate((*hidden, None)):
        expected = functional.linear(expected, params[f"{i}.weight"].T, params[f"{i}.bias"])
        if width and layer_norm:
            expected = functional.layer_norm(expected, [width], params[f"{i}.scale"], params[f"{i}.shift"])
        expected = activation(expected) if width else expected
    assert_close(net.apply(variables, X), expected)
    assert_close(net.apply(variables, X[:, :1], X[:, 1:]), expected)
    assert_close(net.apply_train(variables, X), (expected, variables))


def test_layers_start_as_torchs_linear_does():
    params = mlp(16, (400,), 400).init(KEY).params
    for name, bound in {"0.weight": 0.25, "0.bias": 0.25, "1.weight": 0.05, "1.bias": 0.05}.items():
        assert stats.kstest(params[name].flatten(), stats.uniform(-bound, 2 * bound).cdf).pvalue > 1e-3


def test_init_depends_on_the_key_alone():
    net, generator = mlp(4, (4,), 4), torch.get_rng_state()
    params = net.init(KEY).params
    assert_close(net.init(KEY).params, params, rtol=0, atol=0)
    assert not torch.equal(params["0.weight"], params["1.weight"])
    assert not torch.equal(params["0.weight"], net.init(frl.key(1)).params["0.weight"])
    assert torch.equal(torch.get_rng_state(), generator)


def test_orthogonal_layers_are_orthogonal_whether_wide_or_tall():
    params = (
        mlp(3, (7,), 2, hidden_init=orthogonal_init(2.0), output_init=orthogonal_init(0.5)).init(KEY).params
    )
    assert_close(params["0.weight"] @ params["0.weight"].T, 4 * torch.eye(3))
    assert_close(params["1.weight"].T @ params["1.weight"], 0.25 * torch.eye(2))
    assert not params["0.bias"].any()


def test_a_key_turns_dropout_on():
    def identity(key, inputs, outputs):
        return torch.eye(inputs), torch.zeros(outputs)

    net = mlp(8, (8, 8), 8, dropout=0.2, hidden_init=identity, output_init=identity)
    variables, ones = net.init(KEY), torch.ones(1000, 8)
    assert torch.equal(net.apply(variables, ones), ones)
    dropped = net.apply(variables, ones, key=KEY)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.64])
    # Two layers with one mask would keep 0.8.
    assert (dropped > 0).float().mean().item() == pytest.approx(0.64, abs=0.02)
    assert torch.equal(net.apply(variables, ones, key=KEY), dropped)
    assert not torch.equal(net.apply(variables, ones, key=frl.key(1)), dropped)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 64}, "sequence"),
        ({"hidden": (0,)}, "width"),
        ({"hidden": (4,), "dropout": 1.0}, "dropout"),
    ],
)
def test_a_bad_architecture_is_named(options, message):
    with pytest.raises(frl.InputError, match=message):
        mlp(3, outputs=1, **options)


def test_bad_inputs_and_variables_are_named():
    net = mlp(3, (), 1)
    params = net.init(KEY).params
    for variables, x, message in [
        (frl.Variables(params, {}), X[:, :2], "takes 3 features"),
        (frl.Variables({"0.weight": params["0.weight"]}, {}), X, r"lacks 0\.bias"),
        (frl.Variables({**params, "spare": X}, {}), X, "spare"),
        (params, X, "expected Variables"),
    ]:
        with pytest.raises(frl.InputError, match=message):
            net.apply(variables, x)
