import functools

import pytest
import torch
import torchopt
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import optim, schedules, tree
from functional_rl._base import torch_internals

CASES = {
    "adam": (optim.adam, torch.optim.Adam, {}),
    "adam-tuned": (optim.adam, torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    "adamw": (optim.adamw, torch.optim.AdamW, {}),
    "adamw-tuned": (optim.adamw, torch.optim.AdamW, {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3}),
    "sgd": (optim.sgd, torch.optim.SGD, {}),
    "sgd-momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9}),
    "sgd-nesterov": (optim.sgd, torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "rmsprop": (optim.rmsprop, torch.optim.RMSprop, {}),
    "rmsprop-tuned": (
        optim.rmsprop,
        torch.optim.RMSprop,
        {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "weight_decay": 0.1},
    ),
    "adagrad": (functools.partial(optim.from_torchopt, torchopt.adagrad), torch.optim.Adagrad, {}),
}
cases = pytest.mark.parametrize(("make", "oracle", "options"), CASES.values(), ids=CASES)


def problem(*leading, steps=6):
    """Parameters, and the gradients of each step."""
    generator = torch.Generator().manual_seed(0)
    params, *grads = (
        {
            name: torch.randn(*leading, *shape, generator=generator)
            for name, shape in (("w", (3, 2)), ("b", (2,)))
        }
        for _ in range(steps + 1)
    )
    return params, grads


def descend(optimizer, params, grads, lr):
    state = optimizer.init(params)
    for grad in grads:
        params, state = optimizer.update(grad, state, params, lr)
    return params


def descend_in_torch(make, params, grads, max_norm=None):
    params = tree.map(torch.clone, params)
    optimizer = make(params.values())
    for grad in grads:
        for name, value in params.items():
            value.grad = grad[name].clone()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(params.values(), max_norm)
        optimizer.step()
    return params


@cases
def test_steps_match_torch(make, oracle, options):
    params, grads = problem()
    expected = descend_in_torch(functools.partial(oracle, lr=0.05, **options), params, grads)
    optimizer = make(**options)
    assert_close(descend(optimizer, params, grads, 0.05), expected)
    jitted = optimizer._replace(update=frl.jit(optimizer.update))
    assert_close(descend(jitted, params, grads, torch.tensor(0.05)), expected)


@cases
@pytest.mark.parametrize("lr", [0.05, torch.tensor([0.01, 0.05, 0.1])], ids=["one-rate", "own-rates"])
def test_each_member_matches_torch_without_a_loop(make, oracle, options, lr):
    params, grads = problem(3)
    with torch_internals.without_vmap_fallback():
        result = descend(optim.per_member(make(**options)), params, grads, lr)
    for member, rate in enumerate(torch.as_tensor(lr).expand(3).tolist()):
        alone = functools.partial(oracle, lr=rate, **options)
        assert_close(tree.take(result, member), descend_in_torch(alone, *tree.take((params, grads), member)))


@cases
def test_an_update_is_pure_from_the_first_call(make, oracle, options):
    params, grads = problem()
    used = make(**options)
    arguments = (grads[1], used.update(grads[0], used.init(params), params, 0.1)[1], params)
    before = tree.map(torch.clone, arguments)
    results = [tree.leaves(optimizer.update(*arguments, 0.1)) for optimizer in (make(**options), used, used)]
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert_close(tree.leaves(arguments), tree.leaves(before), rtol=0, atol=0)


def test_gradients_are_matched_to_parameters_by_name():
    params, grads = {"a": torch.zeros(1), "b": torch.zeros(1)}, {"b": torch.ones(1), "a": torch.zeros(1)}
    assert_close(descend(optim.sgd(), params, [grads], 1.0), {"a": torch.zeros(1), "b": -torch.ones(1)})


def test_members_own_their_counters():
    state = optim.per_member(optim.adam()).init(problem(3)[0])
    assert all(len(leaf) == 3 and leaf.is_contiguous() for leaf in tree.leaves(state))


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_torch(max_norm):
    params, grads = problem()
    expected = descend_in_torch(functools.partial(torch.optim.SGD, lr=0.1), params, grads, max_norm)
    assert_close(descend(optim.clipped(optim.sgd(), max_norm), params, grads, 0.1), expected)


def test_each_member_is_clipped_by_its_own_norm():
    grads = {"a": torch.tensor([[60.0], [0.06]]), "b": torch.tensor([[80.0], [0.08]])}
    optimizer = optim.per_member(optim.clipped(optim.sgd(), 1.0))
    moved = descend(optimizer, tree.map(torch.zeros_like, grads), [grads], 1.0)
    assert_close(torch.cat(tree.leaves(moved), 1).norm(dim=1), torch.tensor([1.0, 0.1]))


def test_a_schedule_starts_at_zero_and_scales_the_rate():
    optimizer = optim.scheduled(optim.sgd(), schedules.linear(1.0, 0.0, 4))
    moved = [descend(optimizer, torch.zeros(()), [torch.ones(())] * n, 2.0).item() for n in range(1, 7)]
    assert moved == [-2.0, -3.5, -4.5, -5.0, -5.0, -5.0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.from_torchopt(torchopt.adam, lr=0.1), "pass lr to"),
        (lambda: optim.from_torchopt(torchopt.sgd, momentum=0.9, dampening=0.1), "dampening"),
        (lambda: optim.clipped(optim.sgd(), 0.0), "max_norm"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()


def test_rates_per_member_are_not_spread_over_columns():
    params, sgd = torch.ones(2, 2), optim.sgd()
    with pytest.raises(frl.InputError, match="per_member"):
        sgd.update(params, sgd.init(params), params, torch.tensor([1.0, 100.0]))


def test_a_dead_units_moments_reach_zero_and_a_nan_stays():
    optimizer, params = optim.adam(betas=(0.6, 0.6)), torch.ones(32)
    grads = torch.tensor([1e-17, torch.nan]).repeat(16)
    state = optimizer.init(params)
    for step in range(150):
        params, state = optimizer.update(grads * (step == 0), state, params, 0.1)
    for moment in (x for x in tree.leaves(state) if x.is_floating_point()):
        assert not moment[::2].any() and moment[1::2].isnan().all()
