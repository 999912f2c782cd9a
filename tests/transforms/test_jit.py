import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import optim, random, schedules

X = torch.tensor([-1.0, 2.0])


def test_trees_keywords_and_plain_values_pass_through():
    def fn(net, *, shape, name):
        return {"z": (2 * net.params["w"]).view(shape), "a": [name, None, net.buffers, 3]}

    arguments = {"net": frl.Variables({"w": X}, {}), "shape": torch.Size([2, 1]), "name": "q"}
    result = frl.jit(fn)(**arguments)
    assert list(result) == ["z", "a"]
    assert result["z"].tolist() == [[-2], [4]] and result["a"] == ["q", None, {}, 3]


def test_each_signature_compiles_once(compiles):
    def fn(xs, scale):
        return torch.cat([x * scale / len(x) for x in xs.values()])

    calls = [
        ({"a": X}, 2),
        ({"a": X}, 3),
        ({"a": X}, torch.tensor(3)),
        ({"a": X.double()}, 2),
        ({"a": X[:1]}, 2),
        ({"a": X, "b": -X}, 2),
        ({"b": -X, "a": X}, 2),
    ]
    jitted = frl.jit(fn)
    for arguments in calls * 2:
        assert_close(jitted(*arguments), fn(*arguments))
    assert len(compiles) == len(calls)


def test_one_tensor_passed_twice_does_not_tie_the_arguments():
    subtract = frl.jit(lambda a, b: a - b)
    assert subtract(X, X).tolist() == [0, 0] and subtract(3 * X, X).tolist() == [-2, 4]


def test_autocast_is_part_of_the_signature():
    square, x = frl.jit(lambda x: x @ x), torch.eye(2)
    assert square(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert square(x).dtype == torch.bfloat16


def test_a_constant_result_is_fresh_every_time():
    constant = torch.zeros(2)
    jitted = frl.jit(lambda: (constant, torch.tensor([1.0])))
    for result in jitted():
        result.add_(5)
    assert [x.tolist() for x in jitted()] == [[0, 0], [1]]


def test_a_jitted_function_works_under_vmap_and_grad():
    cube = frl.jit(lambda x: x**3)
    assert torch.vmap(torch.func.grad(cube))(X).tolist() == [3, 12]


def test_noise_follows_the_key(compiles):
    draw = frl.jit(lambda key: random.normal(key))
    assert len({draw(key).item() for key in frl.split(frl.key(0), 100)}) == 100 and len(compiles) == 1


def test_scheduled_steps_and_ten_configurations_compile_once_each(compiles):
    for length in range(1, 11):
        optimizer = optim.scheduled(optim.sgd(), schedules.linear(1.0, 0.0, 5 * length))
        update, x = frl.jit(optimizer.update), torch.zeros(())
        state = optimizer.init(x)
        for _ in range(50):
            x, state = update(torch.ones(()), state, x, torch.tensor(1.0))
        assert x.item() == pytest.approx(-(5 * length + 1) / 2)
        assert len(compiles) == length


def test_many_compiles_warn_and_never_fall_back(compiles):
    jitted = frl.jit(lambda x, n: x * n)
    with pytest.warns(UserWarning, match="pass numbers that vary as tensors"):
        assert [jitted(X, n)[1].item() for n in range(20)] == list(range(0, 40, 2))
    assert len(compiles) == 20


def test_first_calls_from_several_threads_compile_once(compiles):
    def slow(x):
        time.sleep(0.05)
        return torch.func.grad(lambda x: torch.nn.Tanh()(x).sum())(x)

    first, second = frl.jit(slow), frl.jit(slow)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda jitted: jitted(X), [first, second] * 2))
    assert_close(results, [slow(X)] * 4)
    assert len(compiles) == 2


def test_numpy_arguments_join_the_others_on_their_device():
    assert frl.jit(torch.add)(X.to("meta"), np.ones(2, np.float32)).is_meta


def test_forward_mode_derivatives_pass_through():
    with forward_ad.dual_level():
        result = frl.jit(torch.square)(forward_ad.make_dual(X, torch.ones(2)))
        assert forward_ad.unpack_dual(result).tangent.tolist() == [-2, 4]


def test_a_view_changed_in_place_and_a_resized_result_keep_their_meaning():
    def fn(x):
        y, out = x.outer(x + 1), torch.empty(0)
        row = y[0]
        torch.add(y.t_().unsqueeze_(0), 1, out=out)
        total = frl.scan(lambda c, r: (c + r * y[0, 1], None), x, out[0])[0]
        row += total
        return y, out

    assert_close(frl.jit(fn)(X), fn(X))


def test_a_cycle_traces_its_update_once():
    traced = []

    def update(state, row):
        traced.append(None)
        return 10 * state + row

    cycle = frl.Cycle(lambda state, batch: (state, batch), update, lambda state, row: -state - row)
    assert frl.jit(cycle)(torch.tensor(0), torch.tensor([1, 2, 3, 4])) == -1238
    assert len(traced) == 1


def test_disable_jit_runs_python_and_ends_with_its_block():
    jitted = frl.jit(lambda x: x.sum().item())
    with contextlib.suppress(KeyError), frl.disable_jit():
        assert jitted(X) == 1
        raise KeyError
    with pytest.raises(frl.InputError, match="cannot read a tensor's values"):
        jitted(X)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.add_(1), "writes to an input"),
        (lambda x: x[0].zero_() + 1, "writes to an input"),
        (lambda x: x.data.add_(1), "writes to an input"),
        (lambda x: x.detach().unbind()[1].mul_(2), "writes to an input"),
        (lambda x: torch.neg(x, out=x.data), "writes to an input"),
        (lambda x: x.unsqueeze_(0), "writes to an input"),
        (lambda x: setattr(x, "data", x + 1), "assigns to a tensor's .data"),
        (lambda x: X.add_(1) + x, "from outside"),
        (lambda x: X[:1].add_(x[:1]) + x, "from outside"),
        (lambda x: X.data.zero_() + x, "from outside"),
        (lambda x: x + torch.randn(2), "generator"),
        (lambda x: torch.nn.functional.dropout(x, 0.5), "generator"),
        (lambda x: x if x.sum() > 0 else -x, "cannot read"),
        (lambda x: x * x[0].item(), "cannot read"),
        (lambda x: x[x > 0], "cannot read"),
        (lambda x: x * (X * 2)[0].item(), "cannot read"),
        (lambda x: x * len(f"{X[0]:.1f}"), "cannot read"),
        (lambda x: x * X.numpy()[0], "NumPy"),
    ],
)
def test_an_impure_or_untraceable_function_is_refused(fn, message, mode):
    x, generator = X.clone(), torch.get_rng_state()
    with mode(), pytest.raises(frl.InputError, match=message):
        frl.jit(fn)(x)
    assert x.tolist() == X.tolist() == [-1, 2] and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: frl.jit({}), "takes a function"),
        (lambda: frl.jit(torch.neg)(X.clone().requires_grad_()), "gradients do not flow"),
        (lambda: frl.jit(torch.add)(X, X.to("meta")), "one device"),
        (lambda: frl.jit(lambda x: x, donate=True)(x=X), "first positional"),
        (lambda: frl.jit(lambda s: {"x": s["x"][:1]}, donate=True)({"x": X}), "'x' went from"),
        (lambda: frl.jit(lambda s: {"x": s["x"].double()}, donate=True)({"x": X}), "'x' went from"),
        (lambda: frl.jit(lambda s: {"y": X, **s}, donate=True)({"x": X}), "'y' went from absent"),
    ],
)
def test_bad_use_is_named(call, message):
    with pytest.raises(frl.InputError, match=message):
        call()


def test_a_missing_compiler_is_named_and_disable_jit_gets_around_it(monkeypatch):
    jitted = frl.jit(torch.neg)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "absent-c++")
        with pytest.raises(frl.InputError, match=r"C\+\+ compiler.*absent-c\+\+.*--no-jit"):
            jitted(X)
        with frl.disable_jit():
            assert jitted(X).tolist() == [1, -2]


def test_compiled_code_never_keeps_a_stale_number():
    def clipped(x, upper):
        return x.clamp(-lower, upper) * scale

    jitted, scale = frl.jit(clipped), torch.tensor(1.0)
    for lower, upper in [(0.1, 0.1), (0.1, 0.2), (0.3, 0.2), (0.4, 0.4)]:
        for _ in range(2):
            scale += 1
            assert_close(jitted(X, upper), torch.tensor([-lower, upper]) * scale)


def test_compiled_code_takes_any_strides_and_donates_safely(compiles):
    def step(state, x):
        return {"a": state["b"].T, "b": state["a"] + x, "c": state["c"] + state["a"].flip(0)}

    square = torch.arange(9.0).view(3, 3)
    state = expected = {"a": square.T, "b": square[0].expand(3, 3), "c": square}
    jitted = frl.jit(step, donate=True)
    for _ in range(3):
        state, expected = jitted(state, state["c"]), step(expected, expected["c"])
        assert_close(state, expected)
    assert square.flatten().tolist() == list(range(9)) and len(compiles) == 1
