"""jit never runs a stale trace, and does not compile again for a value that the function ignores."""

import array
import collections
import configparser
import contextvars
import ctypes
import dataclasses
import functools
import gc
import importlib
import math
import os
import sys
import time
import types
import weakref
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import functional_rl as frl
from functional_rl._compiler import guards, origins
from functional_rl._compiler.guards import contents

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
    monkeypatch.setattr(math, "tau", math.tau)
    monkeypatch.setattr(gym.Env, "render_mode", None)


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
def attribute_with_a_computed_name():
    config = types.SimpleNamespace(scale_0=2.0)
    return lambda x: x * getattr(config, f"scale_{x.ndim - 1}"), lambda: setattr(config, "scale_0", 3.0)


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


def holding(name, make, key, view=lambda container: container):
    """A container whose item `key` is 2, read through `view` of it."""

    def maker():
        container = make()
        seen = view(container)
        return lambda x: x * float(seen[key]), lambda: container.__setitem__(key, 3)

    maker.__name__ = f"item_of_{name}"
    change(maker)


def read_only(table):
    view = table.view()
    view.flags.writeable = False
    return view


HUGE = contents._MOST_BYTES // 8 + 1
holding("a_large_array", lambda: np.full(200_000, 2.0), -1)
holding("a_huge_array", lambda: np.full(HUGE, 2.0), -1)
holding("a_huge_array_behind_a_read_only_view", lambda: np.full(HUGE, 2.0), -1, read_only)
holding("a_huge_strided_array", lambda: np.full(2 * HUGE, 2.0)[::2], -1)
holding("an_array_of_objects", lambda: np.array([2.0, None]), 0)
holding("a_record", lambda: np.array([(2.0,)], [("scale", float)])[0], "scale")
holding("a_long_list", lambda: [2.0] * 5000, -1)
holding("a_long_deque", lambda: collections.deque([2.0] * 5000), -1)
holding("a_large_dict", lambda: dict.fromkeys(range(5000), 2.0), 4999)
holding("a_user_dict", lambda: collections.UserDict(scale=2.0), "scale")
holding("a_user_dict_subclass", lambda: type("Config", (collections.UserDict,), {})(scale=2.0), "scale")
holding("a_user_list", lambda: collections.UserList([2.0]), 0)
holding("a_chain_map", lambda: {"scale": 2.0}, "scale", lambda base: collections.ChainMap({}, base))
holding("a_mapping_proxy", lambda: {"scale": 2.0}, "scale", types.MappingProxyType)
holding("a_bytearray", lambda: bytearray([2]), 0)
holding("a_huge_bytearray", lambda: bytearray([2]) * 8 * HUGE, -1)
holding("a_memoryview", lambda: bytearray([2]), 0, memoryview)
holding("a_typed_array", lambda: array.array("d", [2.0]), 0)
holding("a_c_array", lambda: (ctypes.c_double * 1)(2.0), 0)


@change
def item_inside_a_long_list():
    rows = [0.0] * 5000 + [{"scale": 2.0}]
    return lambda x: x * rows[-1]["scale"], lambda: rows[-1].update(scale=3.0)


@change
def item_beside_a_counter_in_a_long_list():
    items = [2.0] * 5000

    def apply(x):
        items[0] += 1
        return x * items[1]

    return apply, lambda: items.__setitem__(1, 3.0)


@change
def member_of_a_large_set():
    members = set(range(5000))
    return lambda x: x * 2 if 7 in members else x, lambda: members.remove(7)


@change
def order_of_a_dict():
    scales = collections.OrderedDict(a=2.0, b=3.0)
    return lambda x: x * next(iter(scales.values())), lambda: scales.move_to_end("a")


@change
def view_and_method_of_a_dict():
    first, second = {"a": 2.0}, {"a": 2.0}
    values, get = first.values(), second.get
    return lambda x: x * sum(values) * get("a"), lambda: second.update(a=3.0)


@change
def shape_of_an_array():
    table = np.zeros((2, 3))
    return lambda x: x * len(table), lambda: table.resize((3, 2))


@change
def option_of_a_config_parser():
    config = configparser.ConfigParser()
    config["run"] = {"scale": "2"}
    return lambda x: x * config.getfloat("run", "scale"), lambda: config.set("run", "scale", "3")


@change
def context_variable():
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


@change
def global_looked_up_by_its_name():
    return lambda x: x * globals()["SCALE"], edit_global


@change
def global_of_a_library():
    return lambda x: x * math.tau, lambda: setattr(math, "tau", 3.0)


@change
def global_of_a_library_that_the_function_imports():
    def apply(x):
        from math import tau

        return x * tau

    return apply, lambda: setattr(math, "tau", 3.0)


@change
def attribute_of_a_class_of_a_library():
    return lambda x: x * 2 if gym.Env.render_mode else x, lambda: setattr(gym.Env, "render_mode", "ansi")


@change
def rate_of_a_scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=2.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda x: x * scheduler.get_last_lr()[0], lambda: optimizer.step() or scheduler.step()


@change
def hook_added_to_an_inner_layer():
    model = nn.Sequential(nn.Tanh())
    return model, lambda: model[0].register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])


@change
def hook_removed():
    layer = nn.Tanh()
    return layer, layer.register_forward_hook(lambda module, inputs, output: 2 * output).remove


@change
def global_read_by_a_hook():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: SCALE * output)
    return layer, edit_global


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
        torch.testing.assert_close(jitted(X).detach(), before, rtol=5e-7, atol=0)
    assert compiles.count(fn) == 1
    edit()
    assert not torch.allclose(fn(X), before, rtol=2e-6, atol=0)
    torch.testing.assert_close(jitted(X), fn(X), rtol=5e-7, atol=0)


def test_an_entry_that_the_trace_made_is_watched():
    config = {}
    jitted = frl.jit(lambda x: x * config.setdefault("scale", 2.0))
    jitted(X)
    config["scale"] = 3.0
    assert torch.equal(jitted(X), 3 * X)


def test_an_attribute_that_the_trace_filled_in_is_watched():
    config = types.SimpleNamespace(scale=None)

    def apply(x):
        config.scale = config.scale or 2.0
        return x * config.scale

    jitted = frl.jit(apply)
    jitted(X)
    config.scale = 3.0
    assert torch.equal(jitted(X), 3 * X)


def test_a_cell_of_a_table_is_watched():
    table = pytest.importorskip("pandas").DataFrame({"name": ["a"], "scale": [2.0]})
    jitted = frl.jit(lambda x: x * float(table["scale"][0]))
    jitted(X)
    table.loc[0, "scale"] = 3.0
    assert torch.equal(jitted(X), 3 * X)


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


def test_a_file_beside_the_package_is_the_users():
    assert guards.is_users(f"{frl.__path__[0]}_experiment.py") and guards.is_users("<stdin>")
    assert not any(guards.is_users(module.__file__) for module in (frl, torch, pytest, os))


def traces_of(fn, between):
    """How often `fn` is traced in three calls, with `between()` after each."""
    traces = []
    jitted = frl.jit(lambda x: traces.append(None) or fn(x))
    for _ in range(3):
        assert torch.equal(jitted(X), X)
        between()
    return len(traces)


def test_a_variable_that_the_function_does_not_read_is_not_watched(monkeypatch):
    def change_another():
        monkeypatch.setenv("OTHER", os.getenv("OTHER", "") + "x")

    assert traces_of(lambda x: x * float(os.environ.get("SCALE", 1)), change_another) == 1


def test_stepping_an_environment_whose_space_is_read_does_not_trace_again():
    env, settings = gym.make("Pendulum-v1"), types.SimpleNamespace(step=0.5)
    env.reset(seed=0)
    high = lambda x: x * float(env.action_space.high[0]) * settings.step  # noqa: E731
    assert traces_of(high, lambda: env.step(env.action_space.sample())) == 1


def test_a_log_that_the_function_fills_and_its_caller_empties_does_not_trace_again():
    log = {}
    assert traces_of(lambda x: log.update(shape=[x.shape]) or x, log.clear) == 1


def test_a_file_that_the_function_writes_is_no_input(tmp_path):
    path = tmp_path / "count"
    path.write_text("")
    assert traces_of(lambda x: path.write_text(path.read_text() + "x") and x, path.touch) == 1


def test_a_huge_array_that_is_read_only_is_not_read_at_each_call(monkeypatch):
    monkeypatch.setattr(contents, "_MOST_BYTES", 8)
    table, sums, checksum = np.ones(4), [], contents._checksum
    monkeypatch.setattr(contents, "_checksum", lambda array: sums.append(None) or checksum(array))
    table.flags.writeable = False
    jitted = frl.jit(lambda x: x * float(table[0]))
    assert torch.equal(jitted(X), X) and torch.equal(jitted(X), X) and not sums
    table.flags.writeable = True
    table[0] = 2
    assert torch.equal(jitted(X), 2 * X)


def test_a_watched_buffer_can_still_grow():
    data = bytearray(1)
    jitted = frl.jit(lambda x: x * len(data))
    jitted(X)
    data.append(0)
    assert torch.equal(jitted(X), 2 * X)


def test_a_hook_for_all_modules_is_seen():
    jitted = frl.jit(lambda x: nn.Identity()(x) + 0)
    assert torch.equal(jitted(X), X)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 2 * output):
        assert torch.equal(jitted(X), 2 * X)
    assert torch.equal(jitted(X), X)


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.getenv("SCALE", 1),
        lambda: os.environ.get("SCALE", 1),
        lambda: os.environb.get(b"SCALE", 1),
        lambda: dict(os.environ).get("SCALE", 1),
        lambda: os.path.expandvars("$SCALE").replace("$SCALE", "1"),
        lambda: __import__("os").environ.copy().get("SCALE", 1),
    ],
)
def test_an_environment_variable_is_seen_however_it_is_read(monkeypatch, read):
    monkeypatch.delenv("SCALE", raising=False)
    jitted = frl.jit(lambda x: x * float(read()))
    assert torch.equal(jitted(X), X)
    for scale in (2, 3):
        monkeypatch.setenv("SCALE", str(scale))
        assert torch.equal(jitted(X), scale * X)


@pytest.mark.parametrize("padding", [0, 1 << 20])
@pytest.mark.parametrize("read", [Path.read_text, lambda path: str(np.fromfile(path, sep=" ")[0])])
def test_a_rewritten_file_is_seen(tmp_path, read, padding):
    path = tmp_path / "scale"
    jitted = frl.jit(lambda x: x * float(read(path)))
    for scale in (2, 3):
        path.write_text(str(scale) + " " * padding * scale)
        assert torch.equal(jitted(X), scale * X)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes an importable package of some source, in a folder that counts as site-packages."""
    monkeypatch.setattr(origins, "_INSTALL_FOLDERS", (*origins._INSTALL_FOLDERS, f"{tmp_path}{os.sep}"))
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "installed").mkdir()
        (tmp_path / "installed" / "__init__.py").write_text(source)
        (tmp_path / "installed" / "config.py").write_text("SCALE = 2.0")

    yield write
    for name in ("installed", "installed.config"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "source",
    [
        "from installed import config\ndef apply(x): return x * config.SCALE",
        "def apply(x):\n from .config import SCALE\n return x * SCALE",
        "import torch\nfrom . import config\n"
        "class Layer(torch.nn.Module):\n def forward(self, x): return x * config.SCALE\napply = Layer()",
    ],
)
def test_the_code_of_an_installed_package_is_followed(install, source):
    install(source)
    package = importlib.import_module("installed")
    assert not guards.is_users(package.__file__)
    jitted = frl.jit(lambda x: package.apply(x))
    assert torch.equal(jitted(X), 2 * X)
    package.config.SCALE = 3.0
    assert torch.equal(jitted(X), 3 * X)


def test_of_a_large_library_only_what_the_function_names_is_watched(install):
    install("SCALE = 2.0\n" + "".join(f"def f{i}(): return f{i + 1}()\n" for i in range(400)))
    library = importlib.import_module("installed")

    def apply(x):
        return x * library.SCALE if x is not None else library.f0()

    jitted = frl.jit(apply)
    jitted(X)
    library.SCALE = 3.0
    assert torch.equal(jitted(X), 3 * X) and len(guards.snapshot(apply)) < 20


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
def test_check_jit_finds_a_change_that_the_guards_miss(tmp_path, use, cause):
    folder = tmp_path / "entries"
    (folder / "first").mkdir(parents=True)
    jitted = frl.jit(lambda x: use(x, 1.0 + len(os.listdir(folder))))
    with frl.check_jit():
        first = jitted(X)
        torch.testing.assert_close(jitted(X), first)
        (folder / "second").mkdir()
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
