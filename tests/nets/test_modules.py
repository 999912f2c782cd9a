"""The rules of `from_module`: initialisation, variables, randomness, purity and refusals."""

import copy
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import functional_rl as frl
from functional_rl.testing import assert_no_aliasing, assert_pure, assert_trees_close, assert_trees_equal

KEY = frl.key(0)
X = frl.random.normal(frl.key(1), (6, 4))


class Custom(nn.Linear):
    """A linear layer whose forward pass is `fn(self, *inputs)`."""

    def __init__(self, fn):
        super().__init__(4, 4)
        self.fn = fn

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def generators():
    return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()


def test_members_differ_and_keep_their_own_initialisation():
    def orthogonal():
        layer = nn.Linear(4, 4)
        nn.init.orthogonal_(layer.weight)
        return layer

    weights = frl.ensemble(orthogonal, 5).init(KEY).params["weight"]
    assert len(weights.unique(dim=0)) == 5
    assert_trees_close(weights @ weights.mT, torch.eye(4).expand(5, 4, 4))


def test_initialisation_follows_the_key_for_all_three_generators_and_leaves_them_alone():
    def factory():
        module = nn.Module()
        module.drawn = nn.Parameter(torch.tensor([torch.rand(()), np.random.rand(), random.random()]).float())
        return module

    before = generators()
    network = frl.from_module(factory)
    first, again, other = (network.init(frl.key(seed)).params["drawn"] for seed in (0, 0, 1))
    assert generators() == before
    assert torch.equal(first, again) and (first != other).all()


def test_variables_hold_each_tensor_once_under_its_own_name():
    def factory():
        module = nn.ModuleDict({"a": nn.Module(), "a_b": nn.Module(), "tied": nn.Module()})
        module.a.b_c, module.a_b.c = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))
        module.tied.c = module.a_b.c
        module.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        return module

    variables = frl.from_module(factory).init(KEY)
    assert (list(variables.params), list(variables.buffers)) == (["a.b_c", "a_b.c"], ["frozen"])
    assert_no_aliasing(variables)


@pytest.mark.parametrize(("kind", "name"), [("params", "weight"), ("buffers", "running_mean")])
def test_a_missing_variable_is_named(kind, name):
    network = frl.ensemble(lambda: nn.BatchNorm1d(4), 2)
    variables = network.init(KEY)
    del getattr(variables, kind)[name]
    with pytest.raises(frl.InputError, match=f"{kind} lacks {name}"):
        network.apply(variables, X)


@pytest.mark.parametrize("sequential", [False, True])
def test_tuples_and_dicts_go_in_and_out(sequential):
    def fn(self, obs, extra, gain):
        y = gain * (obs["z"] @ self.weight) + extra[0]
        return {"z": (y, obs["a"]), "a": [y.sum(1)], "none": None}

    network = frl.ensemble(lambda: Custom(fn), 3, sequential=sequential)
    variables, inputs = network.init(KEY), ({"z": X, "a": X.long()}, (X, None), 2.0)
    expected = frl.tree.stack([module(*inputs) for module in frl.nets.to_modules(network, variables)])
    for apply in (network.apply, frl.jit(network.apply)):
        output = apply(variables, *inputs)
        assert_trees_close(output, frl.tree.map(torch.detach, expected))
        assert list(output) == ["z", "a", "none"]


def test_dropout_masks_differ_between_equal_members_repeat_from_the_key_and_need_one():
    module = Custom(lambda self, x: functional.dropout(x, 0.5, self.training))
    network = frl.ensemble([module, module])
    variables, ones = network.init(KEY), torch.ones(40, 50)
    masks = network.apply(variables, ones, key=KEY)
    assert masks.unique().tolist() == [0, 2] and abs(masks.mean() - 1) < 0.06
    assert not torch.equal(*masks)
    assert torch.equal(masks, network.apply_train(variables, ones, key=KEY)[0])
    assert not torch.equal(masks, network.apply(variables, ones, key=frl.key(1)))
    assert (network.apply(variables, ones) == 1).all() and (
        network.apply_train(variables, ones)[0] == 1
    ).all()


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (nn.Dropout1d, (8, 8, 3), 1),
        (nn.Dropout1d, (32, 3), 1),
        (nn.Dropout2d, (8, 8, 3, 3), 2),
        (nn.Dropout3d, (8, 8, 2, 2, 2), 3),
        (nn.Dropout3d, (32, 2, 2, 2), 3),
    ],
)
def test_channel_dropout_drops_whole_channels(layer, shape, shared):
    network = frl.from_module(layer)
    channels = network.apply(network.init(KEY), torch.ones(shape), key=KEY).flatten(-shared)
    assert (channels == channels[..., :1]).all()
    assert (channels.amin(0) < channels.amax(0)).any()


def test_a_part_kept_in_evaluation_mode_has_no_dropout_and_keeps_its_statistics():
    class Pretrained(nn.Sequential):
        def train(self, mode=True):
            super().train(False)

    network = frl.from_module(
        lambda: Pretrained(nn.BatchNorm1d(4), nn.Dropout(), nn.TransformerEncoderLayer(4, 2, 4, 0.5))
    )
    variables = network.init(KEY)
    expected = network.apply(variables, X)
    assert_trees_close(network.apply_train(variables, X, key=KEY), (expected, variables))
    assert_trees_close(network.apply(variables, X, key=KEY), expected)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_attention_with_negligible_dropout_equals_torch_under_masks(batch):
    module = Custom(lambda self, x, hidden: self.attend(x, x, x, hidden, False, torch.ones(3, 3).triu(1) > 0))
    module.attend = nn.MultiheadAttention(4, 2, dropout=1e-9)
    x, hidden = frl.random.normal(KEY, (3, *batch, 4)), (torch.arange(3) == 1).expand(*batch, 3)
    network = frl.ensemble([module])
    output, weights = network.apply(network.init(KEY), x, hidden, key=KEY)
    assert weights is None
    assert_trees_close(output[0], module.eval()(x, hidden)[0].detach())


def test_grouped_attention_with_negligible_dropout_equals_torch():
    def attend(self, q, k, rate):
        return functional.scaled_dot_product_attention(q, k, -k, dropout_p=rate, scale=2.0, enable_gqa=True)

    q, k = frl.random.normal(KEY, (2, 4, 3, 5)), frl.random.normal(frl.key(1), (2, 2, 6, 5))
    network = frl.from_module(lambda: Custom(attend))
    assert_trees_close(network.apply(network.init(KEY), q, k, 1e-9, key=KEY), attend(None, q, k, 0.0))


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        torch.rand_like,
        lambda x: torch.randn(*x.shape, device=x.device),
        lambda x: torch.rand(size=x.shape, dtype=torch.float64),
    ],
)
def test_noise_follows_the_key(draw):
    network = frl.ensemble(lambda: Custom(lambda self, x: torch.stack([draw(x), draw(x)])), 2)
    variables, before = network.init(KEY), generators()
    noise = network.apply(variables, X, key=KEY)
    assert len(noise.unique()) == noise.numel() == 4 * X.numel()
    assert_trees_close(frl.jit(network.apply)(variables, X, key=KEY), noise)
    assert (network.apply(variables, X, key=frl.key(1)) != noise).all()
    with pytest.raises(frl.InputError, match=r"Custom: it calls torch\.rand.*key="):
        network.apply(variables, X)
    assert generators() == before


OTHER_DRAWS = {
    "bernoulli": lambda: Custom(lambda self, x: torch.bernoulli(x.sigmoid())),
    "in_place": lambda: Custom(lambda self, x: torch.empty(3).normal_()),
    "into_out": lambda: Custom(lambda self, x: torch.randn(3, out=torch.empty(3))),
    "rsample": lambda: Custom(lambda self, x: torch.distributions.Normal(x, 1.0, False).rsample()),
    "gumbel": lambda: Custom(lambda self, x: functional.gumbel_softmax(x)),
    "randint": lambda: Custom(lambda self, x: torch.randint(5, (3,))),
    "numpy": lambda: Custom(lambda self, x: x + np.random.rand()),
    "python": lambda: Custom(lambda self, x: x + random.random()),
    "alpha_dropout": lambda: nn.AlphaDropout(0.5),
    "rrelu": nn.RReLU,
}


@pytest.mark.parametrize("draw", OTHER_DRAWS)
@pytest.mark.parametrize("how", ["alone", "ensemble", "jit"])
def test_any_other_draw_is_refused_by_name(draw, how):
    def factory():
        return nn.Sequential(nn.Linear(4, 4), OTHER_DRAWS[draw]())

    # Only jit notices these at the draw itself.
    layer = "Sequential" if draw in ("numpy", "python") and how != "jit" else type(factory()[1]).__name__
    network, before = (
        frl.ensemble(factory, 2) if how == "ensemble" else frl.from_module(factory),
        generators(),
    )
    apply = frl.jit(network.apply_train) if how == "jit" else network.apply_train
    for _ in range(2):
        with pytest.raises(frl.InputError, match=f"^{layer}: .*draws from"):
            apply(network.init(KEY), X, key=KEY)
    assert generators() == before


def test_a_module_that_writes_to_its_input_and_attributes_is_still_pure():
    def fn(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        self.history.append(x)
        return x.relu_() * self.calls * len(self.history)

    def factory():
        module = Custom(fn)
        module.history = []
        return module

    network = frl.from_module(factory)
    assert_pure(network.apply_train, network.init(KEY), X)
    assert torch.equal(network.apply(network.init(KEY), X), X.relu())


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.clamp_(0, 1),
        lambda w: w.detach().zero_(),
        lambda w: w.data.mul_(0.5),
        lambda w: setattr(w, "data", w * 2),
        lambda w: w.__setitem__(0, 1.0),
    ],
)
def test_a_module_that_writes_to_its_weight_never_changes_the_variables(size, write):
    def clipping(self, x):
        with torch.no_grad():
            write(self.weight)
        return x @ self.weight

    network = frl.from_module(lambda: Custom(clipping))
    network = frl.ensemble(network, size) if size else network
    variables = network.init(KEY)
    before = copy.deepcopy(variables)
    with pytest.raises(frl.InputError, match=r"Custom: .*writes to its parameter weight"):
        network.apply(variables, X)
    assert_trees_equal(variables, before)


def test_an_ordinary_shape_error_is_not_blamed_on_vmap():
    network = frl.from_module(lambda: nn.Conv2d(1, 1, 1))
    with pytest.raises(RuntimeError, match="input to conv2d"):
        network.apply(network.init(KEY), X)


def with_attribute(value):
    module = nn.Linear(2, 2)
    module.extra = value
    return module


def with_hook(hook):
    module = nn.Linear(2, 2)
    module.register_forward_hook(hook)
    return module


def scaling(factor):
    return lambda *arguments: factor * arguments[-1]


def test_equal_settings_objects_closures_and_hooks_are_accepted():
    def factory():
        module = with_hook(scaling(2.0))
        module.extra = SimpleNamespace(scale=scaling(torch.ones(1)), owner=module, again=lambda: module.bias)
        return module

    network = frl.ensemble(factory, 2)
    assert network.apply(network.init(KEY), torch.ones(1, 2)).shape == (2, 1, 2)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (nn.Identity(), "takes a function"),
        (lambda: 3, "must return an nn.Module"),
        (lambda module=nn.Identity(): module, "same module twice"),  # noqa: B008
        (lambda: nn.LazyLinear(2), "weight has no shape"),
        (lambda: with_attribute(torch.randn(2)), "differ in extra"),
        (lambda: with_attribute(SimpleNamespace(scale=np.random.rand())), "differ in extra"),
        (lambda: with_attribute(functools.partial(torch.mul, other=np.random.rand())), "differ in extra"),
        (lambda: with_attribute(scaling(torch.randn(1))), "differ in extra"),
        (lambda: with_hook(scaling(np.random.rand())), "differ in forward hooks"),
        (lambda: with_attribute([torch.randn(2)]), "differ in extra"),
        (lambda: with_attribute([nn.Linear(2, 2)]), "differ in extra"),
        (lambda: with_attribute(np.float32(np.random.rand())), "differ in extra"),
        (lambda: with_attribute(torch.randn(2, requires_grad=True)), "differ in extra"),
    ],
)
def test_a_factory_that_cannot_give_independent_members_is_refused(factory, message):
    with pytest.raises(frl.InputError, match=message):
        frl.from_module(factory).init(KEY)


def test_refusals_of_layers_name_them():
    network = frl.from_module(lambda: nn.Embedding(3, 2, max_norm=1.0))
    with pytest.raises(frl.InputError, match="Embedding: max_norm"):
        network.apply(network.init(KEY), torch.arange(3))
    network = frl.from_module(lambda: nn.BatchNorm1d(4))
    with pytest.raises(frl.InputError, match=r"BatchNorm1d: .*more than one value"):
        network.apply_train(network.init(KEY), X[:1])
