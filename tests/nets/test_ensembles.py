"""Ensembles of networks and trained modules, the way back to modules, and combinators."""

import copy

import pytest
import torch
from torch import nn

import functional_rl as frl
from functional_rl.testing import assert_no_aliasing, assert_trees_close, assert_trees_equal

KEY = frl.key(0)
X = frl.random.normal(frl.key(1), (6, 3))


def normalised():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def noisy():
    return nn.Sequential(normalised(), nn.Linear(1, 8), nn.Dropout())


@pytest.mark.parametrize(("members", "rows", "width"), [(10, 10, 10), (2, 3, 4), (1, 1, 1)])
@pytest.mark.parametrize("sequential", [False, True])
def test_no_axis_is_guessed_from_a_size(members, rows, width, sequential):
    network = frl.ensemble(lambda: nn.Linear(width, width), members, sequential=sequential)
    variables, x = network.init(KEY), frl.random.normal(KEY, (members, rows, width))
    weight, bias = variables.params["weight"].mT, variables.params["bias"].unsqueeze(1)
    assert_trees_close(network.apply(variables, x[0]), x[0] @ weight + bias)
    assert_trees_close(network.apply_each(variables, x), x @ weight + bias)
    assert network.apply(variables, x).shape == (members, members, rows, width)
    with pytest.raises(frl.InputError, match=rf"must lead with \[{members}\]"):
        network.apply_each(variables, x.repeat(2, 1, 1))


def test_sequential_mode_gives_the_numbers_of_vmap_on_per_member_inputs():
    batched, looped = (frl.ensemble(noisy, 3, sequential=sequential) for sequential in (False, True))
    variables, x = batched.init(KEY), frl.random.normal(KEY, (3, 6, 3))
    assert_trees_equal(looped.init(KEY), variables)
    output, updated = batched.apply_train_each(variables, x, key=KEY)
    assert_trees_close(looped.apply_train_each(variables, x, key=KEY), (output, updated))
    alone = batched.member.apply_train(frl.tree.take(variables, 2), x[2], key=frl.split(KEY, 3)[2])
    assert_trees_close(frl.tree.take((output, updated), 2), alone)


def test_a_member_does_not_depend_on_the_size_of_its_ensemble():
    small, large = (frl.ensemble(normalised, size).init(KEY) for size in (2, 5))
    assert_trees_equal(frl.tree.take(large, [0, 1]), small)


def test_an_ensemble_of_ensembles_leads_with_both_sizes():
    inner = frl.ensemble(noisy, 2)
    outer = frl.ensemble(inner, 3)
    variables = outer.init(KEY)
    each = [inner.apply_train(frl.tree.take(variables, i), X, key=k) for i, k in enumerate(frl.split(KEY, 3))]
    assert_trees_close(outer.apply_train(variables, X, key=KEY), frl.tree.stack(each))


def test_each_member_is_clipped_by_its_own_norm():
    optimizer = frl.optim.per_member(frl.optim.clipped(frl.optim.sgd(), 1.0))
    params, grads = {"w": torch.zeros(2, 1)}, {"w": torch.tensor([[100.0], [0.1]])}
    moved, _ = optimizer.update(grads, optimizer.init(params), params, 1.0)
    assert_trees_close(moved["w"], torch.tensor([[-1.0], [-0.1]]))


@pytest.mark.parametrize("collect", [list, tuple, nn.ModuleList])
def test_trained_modules_are_copied_with_their_statistics_and_left_alone(collect):
    modules = [frl.nets.to_module(n := frl.from_module(normalised), n.init(k)) for k in frl.split(KEY)]
    for module in modules:
        module.train()(X).sum().backward()
    before = [copy.deepcopy(module.state_dict()) for module in modules]
    network = frl.ensemble(collect(modules))
    variables = network.init(KEY)
    network.apply_train(variables, X)
    assert all(module.training for module in modules)
    assert_trees_equal([module.state_dict() for module in modules], before)
    assert_trees_close(network.apply(variables, X), torch.stack([m.eval()(X).detach() for m in modules]))
    assert_no_aliasing((variables, network.init(KEY), [dict(module.state_dict()) for module in modules]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [[]], "one or more"),
        (lambda: [normalised], "ensemble size"),
        (lambda: [normalised, 0], "ensemble size"),
        (lambda: [normalised(), 2], "takes a function"),
        (lambda: [[normalised()], 2], "size is 2"),
        (lambda: [[nn.Linear(2, 2), nn.Linear(2, 3)]], "differ in params/bias"),
        (lambda: [[nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)]], "differ in params/bias"),
        (lambda: [[nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh())]], "the type of 0"),
        (lambda: [[nn.Dropout(0.1), nn.Dropout(0.2)]], "differ in p: 0.1 against 0.2"),
    ],
)
def test_bad_ensembles_are_refused(arguments, message):
    with pytest.raises(frl.InputError, match=message):
        frl.ensemble(*arguments())


def test_chosen_members_come_out_as_independent_plain_modules(tmp_path):
    network = frl.ensemble(normalised, 3)
    _, variables = network.apply_train(network.init(KEY), X)
    generator = torch.get_rng_state()
    modules = frl.nets.to_modules(network, variables, [2, 0])
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(type(module) is nn.Sequential and not module.training for module in modules)
    assert_no_aliasing((variables, [dict(module.state_dict()) for module in modules]))
    torch.save(modules, tmp_path / "members.pt")
    loaded = torch.load(tmp_path / "members.pt", weights_only=False)
    assert_trees_close(torch.stack([m(X).detach() for m in loaded]), network.apply(variables, X)[[2, 0]])
    with pytest.raises(frl.InputError, match="pick one member"):
        frl.nets.to_module(network.member, variables)


def test_a_wrapped_ensemble_trains_under_torch_optim_as_its_members_do():
    network = frl.ensemble(normalised, 2)
    variables = network.init(KEY)
    wrapped, members = frl.nets.to_module(network, variables), frl.nets.to_modules(network, variables)
    for module in (wrapped, *members):
        optimizer = torch.optim.Adam(module.train().parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (module(X) - X[:, :1]).square().sum().backward()
            optimizer.step()
    assert_trees_close(wrapped.eval()(X).detach(), torch.stack([m.eval()(X).detach() for m in members]))
    assert_trees_equal(variables, network.init(KEY))


def test_a_wrapped_network_draws_fresh_masks_and_resumes_from_its_state_dict():
    network = frl.ensemble(noisy, 2)
    first, second = (frl.nets.to_module(network, network.init(key), key).train() for key in frl.split(KEY))
    assert not torch.equal(first(X) == 0, first(X) == 0)
    second.load_state_dict(first.state_dict())
    twin, expected = copy.deepcopy(first), first(X)
    assert torch.equal(second(X), expected) and torch.equal(twin(X), expected)


def test_combined_parts_keep_their_own_variables_and_a_second_call_sees_the_first():
    part = frl.from_module(noisy)
    network = frl.nets.combine(
        {"twice": part, "unused": part}, lambda calls, x: (calls["twice"](x), calls["twice"](x))
    )
    variables = network.init(KEY)
    assert not torch.equal(*(variables.params[name]["1.weight"] for name in ("twice", "unused")))
    (first, second), updated = network.apply_train(variables, X, key=KEY)
    assert not torch.equal(first == 0, second == 0)
    assert [updated.buffers[name]["0.1.num_batches_tracked"] for name in ("twice", "unused")] == [2, 0]
    assert_trees_equal(variables, network.init(KEY))
    own = frl.Variables(variables.params["twice"], variables.buffers["twice"])
    assert_trees_equal(network.apply(variables, X)[0], part.apply(own, X))
    with pytest.raises(frl.InputError, match="the head must be a Network"):
        frl.nets.combine({"head": nn.Identity()}, print)


def test_a_prior_is_added_and_never_changes():
    part = frl.from_module(normalised)
    network = frl.ensemble(frl.nets.with_prior(part, 3.0), 2)
    variables = network.init(KEY)
    params, buffers = frl.tree.take(variables, 1)
    trained, prior = frl.Variables(params["trained"], buffers["trained"]), frl.Variables(**buffers["prior"])
    assert_trees_close(network.apply(variables, X)[1], part.apply(trained, X) + 3 * part.apply(prior, X))
    assert not params["prior"]
    assert_trees_equal(network.apply_train(variables, X)[1].buffers["prior"], variables.buffers["prior"])
