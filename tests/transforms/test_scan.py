"""`scan` against a plain Python loop, under each transform."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, vmap
from torch.nn.functional import batch_norm
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl._compiler import program

WEIGHT, START, XS = (random.normal(frl.key(i), shape) / 2 for i, shape in enumerate([(3, 3), (3,), (5, 3)]))
modes = pytest.mark.parametrize("wrap", [lambda fn: fn, frl.jit], ids=["eager", "jit"])


def python_loop(body, carry, xs):
    ys = []
    for index in range(len(tree.leaves(xs)[0])):
        carry, y = body(carry, tree.take(xs, index))
        ys.append(y)
    return carry, tree.stack(ys)


def recurrent(loop, weight, start, xs):
    def body(carry, x):
        hidden = (carry["hidden"] @ weight + x * carry["gain"]).tanh()
        return {"hidden": hidden, "gain": carry["gain"], "count": carry["count"] + 1}, (hidden.sum(), x)

    last, (sums, rows) = loop(body, {"count": torch.tensor(0), "hidden": start, "gain": start * 2}, xs)
    return (last["hidden"] * last["gain"]).sum() * last["count"] + (sums.square() * rows[:, 0]).sum()


def nested(loop, weight, start, xs):
    def outer(carry, x):
        last, ys = loop(lambda inner, row: ((inner * row + x).sin(), inner.sum()), carry, weight)
        return last, ys

    last, ys = loop(outer, start, xs)
    return last.sum() + ys.square().sum()


def only_ys(loop, weight, start, xs):
    return loop(lambda h, x: ((h @ weight + x).tanh(), h.sum()), xs[0], xs)[1].square().sum() + start.sum()


def gradient_inside(loop, weight, start, xs):
    def descend(w, x):
        return w - 0.1 * grad(lambda w: ((x @ w).tanh() - start).square().sum())(w), None

    return loop(descend, weight, xs)[0].square().sum()


class Sign(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sign())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient)


SIGN, SCALE = Sign.apply, torch.tensor(2)


def closing_over(loop, weight, start, xs):
    """A real tensor that Python reads, and others that go straight to vmap."""

    def body(h, x):
        return (h @ SIGN(weight * 1) * SCALE.item() + x * vmap(lambda row: start @ row)(weight)).sin(), None

    return loop(body, start, xs)[0].sum()


def gradients(fn):
    return grad(fn, (0, 1, 2))


def by_autograd(fn):
    def call(*args):
        args = [x.detach().requires_grad_() for x in args]
        return torch.autograd.grad(fn(*args), args)

    return call


def for_two(fn, axes):
    return lambda *args: vmap(fn, axes)(
        *(x if axis is None else torch.stack([x, x.cos()], axis) for x, axis in zip(args, axes, strict=True))
    )


TRANSFORMS = {
    "plain": lambda fn: fn,
    "grad": gradients,
    "autograd": by_autograd,
    "vmap": lambda fn: for_two(fn, (0, 1, 1)),
    "vmap of what the body closes over": lambda fn: for_two(fn, (2, None, None)),
    "vmap of vmap": lambda fn: for_two(for_two(fn, (None, None, 0)), (None, 0, None)),
    "vmap of grad": lambda fn: for_two(gradients(fn), (0, None, 0)),
    "grad of vmap": lambda fn: gradients(lambda *args: for_two(fn, (None, 0, 1))(*args).square().sum()),
    "grad of grad": lambda fn: gradients(lambda *args: grad(fn)(*args).square().sum()),
    "forward mode": jacfwd,
}


@pytest.mark.filterwarnings("error:jit compiles each")
@pytest.mark.parametrize(
    ("fn", "transform"),
    [
        *itertools.product([recurrent, nested, only_ys, gradient_inside], TRANSFORMS),
        *itertools.product([closing_over], ["grad", "autograd", "vmap of grad"]),
    ],
)
def test_values_and_gradients_equal_a_python_loops(fn, transform):
    scanned, looped = (TRANSFORMS[transform](lambda *x, by=by: fn(by, *x)) for by in (frl.scan, python_loop))
    expected = looped(WEIGHT, START, XS[:3])
    assert_close(scanned(WEIGHT, START, XS[:3]), expected)
    assert_close(frl.jit(scanned)(WEIGHT, START, XS[:3]), expected, rtol=1e-4, atol=1e-4)


@modes
def test_a_running_sum_worked_out_on_paper(wrap):
    def run(xs, reverse):
        return frl.scan(lambda total, x: (2 * total + x, total), 1, xs, reverse=reverse)

    assert [x.tolist() for x in wrap(run)(torch.tensor([1, 2, 3]), False)] == [19, [1, 3, 8]]
    assert [x.tolist() for x in wrap(run)(torch.tensor([1, 2, 3]), True)] == [25, [12, 5, 1]]


@modes
@pytest.mark.parametrize("length", [0, 1, 4])
def test_a_length_stands_in_for_xs(wrap, length):
    last, ys = wrap(lambda x: frl.scan(lambda c, none: (c * 2, (none, c)), x, length=length))(START)
    assert_close(last, START * 2**length)
    assert_close(ys, (None, START * 2 ** torch.arange(length)[:, None]))


@modes
def test_each_step_draws_from_its_own_key(wrap):
    def body(key, _):
        key, own = frl.split(key)
        return key, random.uniform(own)

    draws = wrap(lambda key: frl.scan(body, key, length=20)[1])(frl.key(0))
    assert len(draws.unique()) == 20 and torch.equal(draws, python_loop(body, frl.key(0), draws)[1])


@modes
def test_the_gradient_reaches_a_modules_variables(wrap):
    class Recurrent(nn.Module):
        def __init__(self, loop):
            super().__init__()
            self.cell, self.loop = nn.Linear(3, 3), loop

        def forward(self, xs):
            return self.loop(lambda h, x: (self.cell(h + x).tanh(), h), xs[0], xs)[1].square().sum()

    def slopes(loop):
        nets = frl.ensemble(lambda: Recurrent(loop), 2)
        return grad(lambda p: nets.apply(frl.Variables(p, {}), XS).sum()), nets.init(frl.key(0)).params

    (scanned, params), (looped, _) = slopes(frl.scan), slopes(python_loop)
    assert_close(wrap(scanned)(params), looped(params))


class Reversed(Sign):
    forward = staticmethod(lambda x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("transform", ["grad", "autograd", "vmap of grad"])
@pytest.mark.parametrize("function", [SIGN, Reversed.apply])
def test_a_function_of_a_closed_over_tensor_keeps_its_gradient(function, transform):
    def total(weight, start, xs):
        return frl.scan(lambda h, x: ((h @ function(weight) + x).sin(), None), start, xs)[0].sum()

    slopes, inputs = TRANSFORMS[transform](total), [x.double() for x in (WEIGHT, START, XS)]
    with pytest.warns(UserWarning, match="each of a scan's 5 steps"):
        assert_close(frl.jit(slopes)(*inputs), slopes(*inputs))


def test_dual_numbers_keep_their_tangents():
    def tangent(start):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(start, torch.ones(3))
            return forward_ad.unpack_dual(
                frl.scan(lambda c, x: (c * dual + x, None), dual, XS)[0] + dual
            ).tangent

    assert_close(frl.jit(tangent)(START), tangent(START))


def test_an_unused_infinite_slope_does_not_spoil_the_gradient():
    def total(xs):
        return frl.scan(lambda c, x: (c + x, (x * 0.0).sqrt()), xs[0], xs)[0].sum()

    assert frl.jit(grad(total))(XS)[:, 0].tolist() == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("transform", ["plain", "grad", "vmap of grad"])
def test_the_compiled_graphs_are_the_same_for_10_and_10_000_steps(monkeypatch, transform):
    sizes, compile_graph = [], program.compile_graph

    def count(graph, *args, **kwargs):
        sizes.append(len(graph.nodes))
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(program, "compile_graph", count)
    monkeypatch.setattr("functional_rl._compiler.cpu.tape.Tape.run", lambda *args: None)
    for length in (10, 10_000):
        frl.jit(TRANSFORMS[transform](lambda *x: nested(frl.scan, *x)))(WEIGHT, START, torch.ones(length, 3))
    assert sizes[: len(sizes) // 2] == sizes[len(sizes) // 2 :] != []


@pytest.mark.parametrize(
    "call",
    [
        lambda step: frl.jit(step)(START, XS),
        lambda step: frl.jit(step)(START, batch=XS),
        lambda step: frl.jit(lambda state, batch: step(state, batch))(START, XS),
        lambda step: frl.jit(vmap(step))(START[None], XS[None])[0],
        lambda step: frl.jit(lambda s: frl.scan(lambda s, x: (step(s, x), None), s, XS.expand(2, 5, 3)))(
            START
        )[0],
    ],
    ids=["plain", "keyword", "lambda", "vmap", "scan"],
)
def test_a_cycle_traces_its_update_once_however_it_is_called(call):
    traced = []

    def update(state, row):
        traced.append(None)
        return torch.maximum(state, row)

    result = call(frl.Cycle(lambda state, batch: (state, batch), update, lambda state, row: state))
    assert len(traced) == 1 and torch.equal(result, torch.maximum(START, XS.amax(0)))


def test_a_cycle_whose_state_changes_form_is_unrolled_with_a_warning():
    growing = frl.Cycle(lambda s, batch: (s, batch), lambda s, row: torch.cat([s, row]), lambda s, row: s)
    with pytest.warns(UserWarning, match="each of its 5 updates"):
        assert_close(frl.jit(growing)(START, XS), torch.cat([START, *XS]))


@modes
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: frl.scan(x, x, x), "takes a function"),
        (lambda x: frl.scan(lambda c, _: (c, c), x), "xs or a length"),
        (lambda x: frl.scan(lambda c, _: (c, c), x, length=-1), "length"),
        (lambda x: frl.scan(lambda c, _: (c, c), x, x, 4), "length is 4, but .* 3 rows"),
        (lambda x: frl.scan(lambda c, _: (c, c), x, (x, x[:2])), "xs of a scan"),
        (lambda x: frl.scan(lambda c, _: c, x, x), r"a pair \(carry, y or None\)"),
        (lambda x: frl.scan(lambda c, row: (c + row, c), 0, x), "int64.*float32"),
        (lambda x: frl.scan(lambda c, _: ({"a": c["a"][1:]}, None), {"a": x}, x), "'a' went from"),
        (lambda x: frl.scan(lambda c, _: (c, "text"), x, x), "got a str"),
    ],
)
def test_bad_use_is_named(wrap, call, message):
    with pytest.raises(frl.InputError, match=message):
        wrap(call)(START)


def leaking(x):
    kept = []
    frl.scan(lambda c, row: (kept.append(c + row) or kept[-1], None), x, x)
    return kept[-1] * x


def accumulating(x):
    total = torch.zeros(())
    return frl.scan(lambda c, row: (c, total.add_(row) + 0), x, x)


def rebinding(x):
    def body(carry, row):
        nonlocal x
        x = x + row
        return carry, x

    return frl.scan(body, (), x)[1]


def normalising(x):
    mean, variance = torch.zeros(1), torch.ones(1)
    rows = x.expand(2, 3)[..., None]
    return frl.scan(lambda c, row: (c, batch_norm(row, mean, variance, training=True)), (), rows)[1] + mean


@pytest.mark.parametrize(
    "transform", [lambda fn: fn, lambda fn: grad(lambda x: tree.leaves(fn(x))[-1].sum())]
)
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (leaking, "is used after it"),
        (accumulating, "from outside"),
        (normalising, "from outside"),
        (rebinding, "cannot rebind x"),
        (lambda x: frl.scan(lambda c, row: (c.add_(row), None), x + 1, x), "needs a pure function"),
        (lambda x: frl.scan(lambda i, _: (i + 1, x[i]), 0, length=3), r"x\[i\[None\]\]\[0\]"),
    ],
)
def test_a_body_with_an_effect_is_refused_by_jit(fn, message, transform):
    with pytest.raises(frl.InputError, match=message):
        frl.jit(transform(fn))(START)


def test_a_second_derivative_through_what_the_body_closes_over_is_refused():
    def total(w):
        v = w * 2

        def body(c, x):
            return c + torch.autograd.grad((v * x * w).sum(), w, create_graph=True)[0], None

        return frl.scan(body, START, XS)[0].sum()

    with pytest.raises(frl.InputError, match=r"use torch\.func\.grad"):
        frl.jit(grad(total))(START)


def test_dropout_inside_a_modules_scan_is_refused_by_jit():
    class Noisy(nn.Dropout):
        def forward(self, xs):
            return frl.scan(lambda c, x: (c, nn.Dropout.forward(self, x)), xs, xs)[1]

    net = frl.from_module(Noisy)
    with pytest.raises(frl.InputError, match="repeat one draw"):
        frl.jit(lambda key: net.apply(frl.Variables({}, {}), XS, key=key))(frl.key(0))
