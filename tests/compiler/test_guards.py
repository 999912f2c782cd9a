"""jit never runs a stale trace, and does not compile again for a value that the function ignores."""

import collections
import dataclasses
import functools
import gc
import os
import sys
import time
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import functional_rl as frl
from functional_rl._compiler import guards

X = torch.tensor([-1.0, 2.0])
SCALE = 2.0
CHANGES = []


def change(make):
    """Register a maker of `(function, edit)`, where the edit changes the function's result."""
    CHANGES.append(make)
    return make


def edit_global():
    global SCALE
    SCALE = 3.0


@pytest.fixture(autouse=True)
def restore_global(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)


def scaled(x):
    return x * SCALE


@change
def closure():
    scale = 2.0

    def edit():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, edit


@change
def global_number():
    return scaled, edit_global


@change
def global_of_a_function_called_in_a_comprehension():
    return lambda x: sum([scaled(x) for _ in range(2)]), edit_global


@change
def global_behind_a_library_transform():
    return frl.tree.vmap(torch.func.grad(scaled)), edit_global


@change
def global_behind_another_jit():
    inner = frl.jit(scaled)
    return lambda x: inner(x) + 1, edit_global


@change
def global_read_by_a_named_tuple_method():
    class Pair(NamedTuple):
        shift: float

        def apply(self, x):
            return x * SCALE + self.shift

    pair = Pair(1.0)
    return lambda x: pair.apply(x), edit_global


@change
def global_read_by_a_constructor():
    class Scaler:
        def __init__(self):
            self.scale = SCALE

    return lambda x: x * Scaler().scale, edit_global


@change
def global_read_by_a_parent_method():
    class Parent:
        def __call__(self, x):
            return x * SCALE

    class Child(Parent):
        def __call__(self, x):
            return super().__call__(x) + 1

    return Child(), edit_global


@change
def attribute():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2.0))
    return lambda x: x * config.inner.scale, lambda: setattr(config.inner, "scale", 3.0)


@change
def attribute_named_by_a_string():
    config, name = types.SimpleNamespace(scale=2.0), "scale"
    return lambda x: x * getattr(config, name), lambda: setattr(config, name, 3.0)


@change
def attribute_that_was_absent():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "scale", 2.0), lambda: setattr(config, "scale", 3.0)


@change
def attribute_read_in_bulk():
    config = dataclasses.make_dataclass("Config", ["scale"])(2.0)
    return lambda x: x * dataclasses.astuple(config)[0], lambda: setattr(config, "scale", 3.0)


@change
def attribute_in_a_slot():
    config = dataclasses.make_dataclass("Config", ["scale"], slots=True)(2.0)
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 3.0)


@change
def attribute_behind_a_property_and_a_bound_method():
    class Scaler:
        hidden = 2.0

        @property
        def scale(self):
            return self.hidden

        def apply(self, x):
            return x * self.scale

    scaler = Scaler()
    return scaler.apply, lambda: setattr(scaler, "hidden", 3.0)


@change
def attribute_behind_getitem():
    class Config:
        def __init__(self):
            self.values = {"scale": 2.0}

        def __getitem__(self, name):
            return self.values[name]

    config = Config()
    return lambda x: x * config["scale"], lambda: config.values.update(scale=3.0)


@change
def attribute_of_a_class():
    class Config:
        scale = 2.0

    return lambda x: x * Config.scale, lambda: setattr(Config, "scale", 3.0)


@change
def class_attribute_that_is_no_number():
    class Config:
        activation = torch.relu

    config = Config()
    return lambda x: config.activation(x), lambda: setattr(Config, "activation", torch.tanh)


@change
def attribute_of_a_function():
    def apply(x):
        return x * apply.scale

    apply.scale = 2.0
    return apply, lambda: setattr(apply, "scale", 3.0)


@change
def attribute_of_a_python_module():
    module = sys.modules[__name__]
    return lambda x: x * module.SCALE, edit_global


@change
def reloaded_code():
    def apply(x):
        return x * 2

    return apply, lambda: setattr(apply, "__code__", (lambda x: x * 3).__code__)


@change
def dict_entry():
    config = {"scales": [2.0]}
    return lambda x: x * config["scales"][0], lambda: config["scales"].__setitem__(0, 3.0)


@change
def new_dict_entry():
    config = {}
    return lambda x: x * config.get("scale", 2.0), lambda: config.update(scale=3.0)


@change
def renamed_dict_entry():
    config = {"other": 2.0}
    return lambda x: x * config.get("scale", 1.0), lambda: config.update(scale=config.pop("other"))


@change
def longer_list():
    scales = [2.0]
    return lambda x: x * sum(scales), lambda: scales.append(1.0)


@change
def set_member():
    flags = {"double"}
    return lambda x: x * 2 if "double" in flags else x, lambda: flags.symmetric_difference_update(
        {"double", "a"}
    )


@change
def deque_member():
    scales = collections.deque([2.0], maxlen=1)
    return lambda x: x * scales[-1], lambda: scales.append(3.0)


@change
def numpy_array():
    scales = np.full(5000, 2.0)
    return lambda x: x * float(scales[0]), lambda: scales.fill(3.0)


@change
def sign_of_zero():
    config = {"zero": 0.0}
    return lambda x: torch.copysign(x, torch.tensor(config["zero"])), lambda: config.update(zero=-0.0)


@change
def partial_argument():
    config = {"scale": 2.0}
    return functools.partial(lambda c, x: x * c["scale"], config), lambda: config.update(scale=3.0)


@change
def default_argument():
    config = {"scale": 2.0}
    return lambda x, c=config: x * c["scale"], lambda: config.update(scale=3.0)


@change
def tensor_written_in_place():
    scale = torch.tensor(2.0)
    return lambda x: x * scale, lambda: scale.fill_(3.0)


@change
def tensor_replaced():
    config = {"scale": torch.tensor(2.0)}
    return lambda x: x * config["scale"], lambda: config.update(scale=torch.tensor(3.0))


@change
def parameter_given_new_data():
    layer = nn.PReLU()
    return lambda x: layer(x), lambda: setattr(layer.weight, "data", torch.tensor([3.0]))


@change
def option_of_a_torch_module():
    model = nn.Sequential(nn.LeakyReLU(0.1))
    return model, lambda: setattr(model[0], "negative_slope", 0.5)


def reading(name, read):
    def make():
        number = torch.tensor(1)
        return lambda x: x * read(number), lambda: number.data.sub_(1)

    make.__name__ = f"tensor_read_by_{name}"
    change(make)


reading("item", lambda n: n.item())
reading("float", float)
reading("if", lambda n: 2 if n else 3)
reading("tolist", lambda n: n.tolist())
reading("str", lambda n: int(str(n)[7]))
reading("list_index", lambda n: (5, 7)[n])
reading("tensor_index", lambda n: X[n])
reading("slice", lambda n: X[n:].sum())
reading("equal", lambda n: torch.equal(n, torch.tensor(1)))
reading("a_new_tensor", lambda n: torch.tensor([n, n]))
reading("a_fill_value", lambda n: torch.full((2,), n))
reading("dlpack", lambda n: int(np.from_dlpack(n)))
reading("a_folded_constant", lambda n: (torch.tensor(3) * n).item())


@change
def tensor_transposed_in_place():
    table = torch.arange(4.0).view(2, 2)
    return lambda x: x * table, table.t_


def step_of(reward):
    one, flag = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.bool)
    return frl.Transition(one, one, torch.full((1, 1), reward), flag, one, flag)


def on_a_replay(name, kind, edit, field="reward"):
    def make():
        replay = kind(step_of(0.0), 4, n_step=2)
        for reward in (1.0, 2.0, 3.0):
            replay.add(step_of(reward))
        if kind is frl.data.PrioritizedReplay:
            replay.set_priorities(torch.tensor([0]), torch.tensor([3.0]).double())
        sample = replay.sample
        return lambda x: getattr(sample(frl.key(0)[None], (9,)), field).flatten(), lambda: edit(replay)

    make.__name__ = f"replay_given_{name}"
    change(make)


class OwnReplay(frl.data.Replay):
    pass


def new_rewards(replay):
    replay.storage = replay.storage._replace(reward=torch.full((4,), 9.0))


on_a_replay("a_column", frl.data.Replay, new_rewards)
on_a_replay("a_column_in_a_subclass", OwnReplay, new_rewards)
on_a_replay("sizes", frl.data.Replay, lambda replay: setattr(replay, "sizes", torch.tensor([1])))
on_a_replay("more_steps", frl.data.Replay, lambda replay: setattr(replay, "n_step", 3), "steps")
on_a_replay("a_beta", frl.data.PrioritizedReplay, lambda replay: setattr(replay, "beta", 1.0), "weight")


@change
def data_set_given_a_column():
    data = frl.data.Dataset(frl.tree.take(step_of(1.0), 0), None, None, None)
    sample = data.sample
    return (
        lambda x: sample(frl.key(0)[None], (2,)).reward,
        lambda: setattr(data, "transitions", frl.tree.take(step_of(2.0), 0)),
    )


@pytest.mark.parametrize("make", CHANGES, ids=lambda make: make.__name__)
def test_a_changed_value_is_seen(make, compiles):
    fn, edit = make()
    jitted = frl.jit(fn)
    before = fn(X).detach()
    for _ in range(2):
        assert torch.equal(jitted(X), before)
    assert compiles.count(fn) == 1
    edit()
    assert not torch.equal(fn(X), before)
    assert torch.equal(jitted(X), fn(X))


def test_a_function_passed_as_an_argument_is_watched():
    jitted = frl.jit(lambda fn, x: fn(x))
    assert jitted(scaled, X).tolist() == [-2, 4]
    edit_global()
    assert jitted(scaled, X).tolist() == [-3, 6]


def test_a_function_may_name_a_class_of_the_library():
    jitted = frl.jit(lambda x: frl.Variables({"w": x}, {}).params["w"] + variables({}, {"b": x}).buffers["b"])
    variables = frl.Variables
    assert jitted(X).tolist() == [-2, 4]


def test_an_attribute_that_the_function_ignores_does_not_recompile(compiles):
    class Trainer:
        def __init__(self):
            self.scale, self.steps = 2.0, 0

        def update(self, x):
            return x * self.scale

    trainer = Trainer()
    jitted = frl.jit(trainer.update)
    for _ in range(3):
        trainer.steps += 1
        trainer.scale = float("2")
        jitted(X)
    assert len(compiles) == 1


def test_a_counter_that_the_function_bumps_does_not_recompile():
    traces = []

    def counted(x):
        traces.append(None)
        return x + 1

    jitted = frl.jit(counted)
    for _ in range(3):
        jitted(X)
    assert len(traces) == 1


def test_a_tensor_written_in_place_does_not_recompile(compiles):
    scale = torch.tensor(1.0)
    jitted = frl.jit(lambda x: x * scale)
    assert [jitted(X)[1].item() for _ in range(3) if scale.add_(1)] == [4, 6, 8]
    assert len(compiles) == 1


@pytest.mark.parametrize("table", [[2.0] * 5000, np.full(200_000, 2.0)], ids=["list", "array"])
def test_a_container_too_large_to_watch_is_announced(table):
    with pytest.warns(UserWarning, match="too large for jit to watch"):
        frl.jit(lambda x: x * float(table[0]))(X)


def test_a_file_beside_the_package_is_the_users():
    folder = frl.__path__[0]
    assert guards._is_users(f"{folder}_experiment.py")
    assert not guards._is_users(frl.__file__)


def test_a_changed_value_that_leaves_the_trace_alone_does_not_compile_again(compiles):
    counter = types.SimpleNamespace(step=0)
    jitted = frl.jit(lambda x: x * 2 if counter.step < 15 else x)
    with pytest.warns(UserWarning, match="16 times, this time because 'step' changed"):
        assert [jitted(X)[1].item() for counter.step in range(17)] == [4] * 15 + [2] * 2
    assert len(compiles) == 2


def test_a_flag_that_comes_back_is_neither_traced_nor_compiled_again():
    traces, model = [], nn.Sequential(nn.LeakyReLU())
    jitted = frl.jit(lambda x: traces.append(None) or model(x))
    assert [jitted(X)[0].item() for model[0].negative_slope in (0.5, 0.25) * 3] == [-0.5, -0.25] * 3
    assert len(traces) == 2


def test_a_replaced_tensor_is_let_go_and_needs_no_compiling(compiles):
    held = {"table": torch.ones(2)}
    jitted, old = frl.jit(lambda x: x * held["table"]), weakref.ref(held["table"].untyped_storage())
    jitted(X)
    held["table"] = torch.full((2,), 3.0)
    assert jitted(X).tolist() == [-3, 6] and len(compiles) == 1
    gc.collect()
    assert old() is None


def test_adding_to_a_replay_does_not_trace_its_sampling_again():
    replay, traces = frl.data.PrioritizedReplay(step_of(0.0), 4), []
    sample = frl.jit(lambda keys: traces.append(None) or replay.sample(keys, (50,)).reward.max())
    for reward in (1.0, 2.0, 3.0):
        replay.add(step_of(reward))
        assert sample(frl.key(0)[None]) == reward
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda x, value: x * value, "other operations"),
        (lambda x, value: x * torch.tensor([value, 1.0]), "other constants"),
        (lambda x, value: (x, value), "other Python values"),
        (lambda x, value: frl.scan(lambda c, _: (c * 2, None), x, length=int(value))[0], "other operations"),
    ],
)
def test_check_jit_finds_a_change_that_the_guards_miss(monkeypatch, use, cause):
    monkeypatch.setenv("HIDDEN_SCALE", "2")
    jitted = frl.jit(lambda x: use(x, float(os.getenv("HIDDEN_SCALE"))))
    with frl.check_jit():
        first = jitted(X)
        torch.testing.assert_close(jitted(X), first)
        monkeypatch.setenv("HIDDEN_SCALE", "3")
        with pytest.raises(frl.InputError, match=cause):
            jitted(X)
    torch.testing.assert_close(jitted(X), first)


def test_the_testing_kit_checks_traces():
    def drifting(x):
        # The results agree, so only the trace shows it.
        return x.clamp(max=time.time())

    with pytest.raises(AssertionError, match="traced again"):
        frl.testing.assert_compiled_equals_eager(drifting, X)
    compiled = frl.testing.Variant("compiled")(drifting)
    compiled(X)
    with pytest.raises(frl.InputError, match="traced again"):
        compiled(X)
