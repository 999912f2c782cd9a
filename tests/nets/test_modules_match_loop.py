"""Each kind of layer, under each transform, against a plain loop over ordinary modules."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import functional_rl as frl
from functional_rl._base import torch_internals
from functional_rl.testing import assert_trees_close, assert_trees_equal

MEMBERS, ROWS = 2, 5


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("scale", torch.rand(2) + 1)
        self.register_buffer("order", torch.randperm(3), persistent=False)
        self.shift = torch.tensor([1.0, 2.0])

    def forward(self, x):
        return super().forward(x[:, self.order]) * self.scale + self.shift


class Tracking(nn.Linear):
    """Updates its buffers in each of the ways that people write."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        x = super().forward(x)
        if self.training:
            self.calls += 1
            self.mean = 0.5 * (self.mean + x.mean(0).detach())
            self.total.data.add_(x.data.sum(0))
            self.last.data = x[-1]
        return x - self.mean + self.last


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 3, padding_idx=0), nn.Linear(3, 6)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed((x.abs() * 5).long() % 6).tanh())


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 2, batch_first=True, **options)

    def forward(self, x):
        memory = x[..., : self.attend.kdim]
        output, weights = self.attend(x, memory, memory)
        return output + weights[..., :1]


class CausalAttention(nn.Linear):
    def __init__(self, rate):
        super().__init__(4, 12)
        self.rate = rate

    def forward(self, x):
        q, k, v = super().forward(x).unsqueeze(1).chunk(3, -1)
        rate = self.rate if self.training else 0.0
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.core, self.head = kind(4, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.core(x)[0])


class Cell(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.core = kind(3, 3)

    def forward(self, x):
        return frl.tree.leaves(self.core(x, self.core(x)))[0]


def after_linear(*layers):
    return nn.Sequential(nn.Linear(3, 4), *layers, nn.Tanh(), nn.Linear(4, 2))


def partly_frozen():
    module = after_linear()
    module[0].requires_grad_(False)
    return module


def hooked(wrap):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return after_linear(wrap(nn.Linear(4, 4)))


def transformer(rate):
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=rate, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


# A factory, and the shape of one row of its input.
KINDS = {
    "batch_norm": (lambda: after_linear(nn.BatchNorm1d(4)), (3,)),
    "layer_norm": (lambda: after_linear(nn.LayerNorm(4)), (3,)),
    "dropout": (lambda: after_linear(nn.Dropout(0.5), nn.Linear(4, 4), nn.Dropout(0.25, True)), (3,)),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout2d(0.3), nn.MaxPool2d(2)
        ),
        (2, 3, 3),
    ),
    "tied_embedding": (Tokens, (2,)),
    "constant_buffers": (Scaled, (3,)),
    "frozen": (partly_frozen, (3,)),
    "transformer": (lambda: transformer(0.2), (3, 4)),
}
RARER_KINDS = {
    "input_batch_norm": (lambda: nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 2)), (3,)),
    "cumulative_batch_norm": (lambda: after_linear(*[nn.BatchNorm1d(4, momentum=None)] * 2), (3,)),
    "untracked_batch_norm": (lambda: after_linear(nn.BatchNorm1d(4, track_running_stats=False)), (3,)),
    "group_and_instance_norm": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, track_running_stats=True)
        ),
        (2, 5),
    ),
    "prelu": (lambda: nn.Sequential(nn.PReLU(3), after_linear(nn.PReLU())), (3,)),
    "own_statistics": (Tracking, (3,)),
    "reused_layer": (lambda: after_linear(*[nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()] * 2), (3,)),
    "weight_norm": (lambda: hooked(parametrizations.weight_norm), (3,)),
    "whole_weight_norm": (lambda: hooked(lambda x: parametrizations.weight_norm(x, dim=None)), (3,)),
    "spectral_norm": (lambda: hooked(parametrizations.spectral_norm), (3,)),
    "hooked_weight_norm": (lambda: hooked(nn.utils.weight_norm), (3,)),
    "hooked_spectral_norm": (lambda: hooked(nn.utils.spectral_norm), (3,)),
    "attention": (
        lambda: Attention(dropout=0.3, kdim=3, vdim=3, add_bias_kv=True, add_zero_attn=True),
        (3, 4),
    ),
    "causal_attention": (lambda: CausalAttention(0.3), (3, 4)),
    "transformer_without_dropout": (lambda: transformer(0.0), (3, 4)),
}
RECURRENT = {
    "LSTM": (lambda: Recurrent(nn.LSTM), (2, 4)),
    "GRU": (lambda: Recurrent(nn.GRU), (2, 4)),
    "GRUCell": (lambda: Cell(nn.GRUCell), (3,)),
    "LSTMCell": (lambda: Cell(nn.LSTMCell), (3,)),
}
EVERY_KIND = KINDS | RARER_KINDS | RECURRENT


def with_masks_of(key):
    """Give ordinary modules the documented masks: draw i of a pass comes from `fold_in(key, i)`."""
    draws = itertools.count()

    def dropout(x, p=0.5, training=True, inplace=False, shape=None):
        if not training or p == 0:
            return x
        return x * (frl.random.bits(frl.fold_in(key, next(draws)), shape or x.shape) >= p * 2**32) / (1 - p)

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if is_causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return dropout(scores.softmax(-1), dropout_p) @ v

    return mock.patch.multiple(
        functional,
        dropout=dropout,
        dropout2d=lambda x, *rest: dropout(x, *rest, shape=(*x.shape[:2], 1, 1)),
        scaled_dot_product_attention=attention,
    )


def objective(output):
    return (output + 0.3).sin().sum()


def by_loop(factory, variables, x, key):
    """The training output, gradients, new buffers and evaluation output of each member."""
    results = []
    for i, member_key in enumerate(frl.split(key, MEMBERS)):
        with torch.random.fork_rng([]):
            module = factory()
        params, buffers = frl.tree.take(variables, i)
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            tensor.detach().copy_((params | buffers)[name])
        with with_masks_of(member_key):
            output = module(x)
        objective(output).backward()
        grads = {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
        frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
        results.append((output, grads, dict(module.named_buffers()) | frozen, module.eval()(x)))
    return frl.tree.map(torch.detach, frl.tree.stack(results))


def by_ensemble(network):
    def run(variables, x, key):
        def loss(params):
            output, updated = network.apply_train(frl.Variables(params, variables.buffers), x, key=key)
            return objective(output), (output, updated.buffers)

        grads, (output, buffers) = torch.func.grad(loss, has_aux=True)(variables.params)
        return output, grads, buffers, network.apply(frl.Variables(variables.params, buffers), x)

    return run


def arguments(network, row, seed=0):
    init_key, data_key, key = frl.split(frl.key(seed), 3)
    return network.init(init_key), frl.random.normal(data_key, (ROWS, *row)), key


def check(kind, *, jit=False, population=False, sequential=False):
    factory, row = EVERY_KIND[kind]
    generator = torch.get_rng_state()
    network = frl.ensemble(factory, MEMBERS, sequential=sequential)
    each = [arguments(network, row, seed) for seed in range(3 if population else 1)]
    args, expected = frl.tree.stack(each), frl.tree.stack([by_loop(factory, *own) for own in each])
    run = frl.tree.vmap(by_ensemble(network)) if population else by_ensemble(network)
    if not population:
        args, expected = frl.tree.take((args, expected), 0)
    before = copy.deepcopy(args)
    with torch_internals.without_vmap_fallback():
        actual = (frl.jit(run) if jit else run)(*args)
    assert_trees_close(actual, expected, atol=1e-4)
    assert_trees_equal(args, before)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("kind", KINDS | RARER_KINDS)
def test_an_ensemble_equals_a_loop(kind):
    check(kind)


@pytest.mark.parametrize("kind", KINDS | RARER_KINDS)
def test_a_population_of_ensembles_equals_a_loop(kind):
    check(kind, population=True)


@pytest.mark.parametrize("kind", KINDS | RARER_KINDS)
@pytest.mark.slow_unless("^(?!transformer)")
def test_a_jitted_ensemble_equals_a_loop(kind):
    check(kind, jit=True, population=kind in KINDS)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_sequential_ensemble_equals_a_loop(kind):
    check(kind, sequential=True)


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_jitted_sequential_ensemble_equals_a_loop(kind):
    check(kind, sequential=True, jit=True)


class Packed(nn.GRU):
    def forward(self, x):
        return super().forward(nn.utils.rnn.PackedSequence(x, torch.ones(len(x), dtype=torch.int64)))[1]


@pytest.mark.parametrize("jit", [False, True])
def test_the_error_for_a_layer_that_vmap_cannot_batch_names_it_and_the_way_out(jit):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.bias.sum() > 0 else x

    for factory, name in ((lambda: Packed(3, 2), "Packed"), (lambda: Branching(3, 3), "Branching")):
        network = frl.ensemble(factory, MEMBERS)
        # A loop over the members would not help jit, which cannot read the sequences' lengths.
        is_read = jit and name == "Packed"
        cause = "jit cannot read" if is_read else rf"vmap cannot batch {name}\b.*sequential=True"
        with pytest.raises(frl.InputError, match=cause):
            (frl.jit(network.apply) if jit else network.apply)(network.init(frl.key(0)), torch.ones(2, 3))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_members_come_out_as_modules_after_use_and_go_back_in(kind):
    factory, row = EVERY_KIND[kind]
    network = frl.ensemble(factory, MEMBERS)
    variables, x, key = arguments(network, row)
    *_, buffers, expected = by_ensemble(network)(variables, x, key)
    variables = variables._replace(buffers=buffers)
    modules = frl.nets.to_modules(network, variables)
    assert_trees_close(torch.stack([module(x).detach() for module in modules]), expected, atol=1e-4)
    assert_trees_equal(frl.ensemble(modules).init(key), variables)


@pytest.mark.slow
def test_compiled_code_equals_eager_with_batch_norm_dropout_and_a_convolution():
    factory, row = KINDS["convolution"]
    network = frl.ensemble(factory, MEMBERS)
    run = by_ensemble(network)
    compiled = frl.jit(run)
    for seed in range(2):
        args = arguments(network, row, seed)
        assert_trees_close(compiled(*args), run(*args), atol=1e-4)


def test_dropout_in_place_changes_its_input_as_in_torch():
    class Discarding(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            nn.functional.dropout(hidden, 0.5, self.training, inplace=True)
            return hidden

    net = frl.ensemble(frl.from_module(lambda: Discarding(2, 64)), 2)
    variables, x = net.init(frl.key(0)), torch.ones(1, 2)
    ratios = net.apply(variables, x, key=frl.key(1)) / net.apply(variables, x)
    assert ratios.unique().tolist() == [0, 2]
