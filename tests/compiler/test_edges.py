"""Calls at the edge of what torch accepts: `jit` gives eager's numbers, or eager's error."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._base.tracer import shapes

ROWS = torch.arange(4)

INVALID = {
    "a layer on float64": lambda x: functional.linear(x.double(), x, x[:, 0]),
    "a float64 bias": lambda x: torch.addmm(x[:, 0].double(), x, x.T),
    "a product of two dtypes": lambda x: x @ x.T.double(),
    "too few values": lambda x: x.index_put((ROWS,), x[:2]),
    "too many values": lambda x: x.index_put((ROWS[:2],), x),
    "values of another dtype": lambda x: x.index_put((ROWS,), x.double()),
    "a mask of another shape": lambda x: x.index_put((x[:1] > 0,), x[0, 0]),
    "narrow rows": lambda x: x.index_add(0, ROWS, x[:, :2]),
    "a short source": lambda x: x.scatter(0, ROWS[:, None].expand(4, 3), x[:2]),
    "a wide index": lambda x: x.gather(0, ROWS.expand(4, 4)),
    "a real index": lambda x: x.index_select(0, ROWS.float()),
    "a class too many": lambda x: functional.one_hot(x.long() * 3, 3),
    "a negative class": lambda x: functional.one_hot(-x.long(), num_classes=3),
}


@pytest.mark.parametrize("size", ["small", "too large to try"])
@pytest.mark.parametrize("name", INVALID)
def test_what_eager_refuses_is_refused(monkeypatch, name, size):
    monkeypatch.setattr(shapes, "_remembered", {})
    if size != "small":
        monkeypatch.setattr(shapes, "_MOST_ELEMENTS", 0)
    for fn in (INVALID[name], frl.jit(INVALID[name])):
        with pytest.raises((RuntimeError, IndexError)):
            fn(torch.ones(4, 3))


@pytest.mark.parametrize(
    "fn", [lambda n: n.softmax(0), lambda n: n**-1, lambda n: n.half().masked_fill(n > 0, -1e9)]
)
def test_a_dtype_that_eager_refuses_is_refused_with_the_line(fn):
    with pytest.raises(RuntimeError) as raised:
        frl.jit(fn)(ROWS)
    assert raised.value.__notes__[0].endswith(f"{__file__}:{fn.__code__.co_firstlineno}")


def reused_array(x):
    array = np.ones(3, np.float32)
    copied, shared = torch.tensor(array), torch.from_numpy(array)
    results = []
    for _ in range(2):
        results.append(x * shared[:])
        array *= 5
    return x * copied, *results, x * shared


def running_statistics(x):
    mean, variance = torch.zeros(3), torch.ones(3)
    torch.batch_norm_update_stats(x, mean, variance, 0.1)
    return mean, variance


def lists_that_share_memory(x):
    a, b = x + 1, x + 2
    torch._foreach_add_([a, b], [b, a[:]])
    return a, b


def another_default_dtype(x):
    torch.set_default_dtype(torch.float64)
    try:
        return x.int() * 0.1 - x.double() * 0.1
    finally:
        torch.set_default_dtype(torch.float32)


def sums_in_half_precision(x):
    places, ones = torch.zeros(3000, dtype=torch.int64), torch.ones(3000, 3, dtype=torch.bfloat16)
    return x.bfloat16().scatter_add(0, places[:, None].expand(-1, 3), ones), x.bfloat16().index_add(
        0, places, ones
    )


def a_long_chain(x):
    y = x
    for _ in range(200):
        y = torch.ops.aten.gelu_backward(y, x * 0 + 9, approximate="tanh")
    return y


def nearly_all_the_way(x):
    return x.bfloat16().lerp(0 * x.bfloat16(), 1.001)


@pytest.mark.parametrize(
    "fn",
    [
        reused_array,
        running_statistics,
        lists_that_share_memory,
        another_default_dtype,
        sums_in_half_precision,
        a_long_chain,
        nearly_all_the_way,
        lambda x: functional.one_hot(x.long() % 3, 3),
    ],
)
def test_what_eager_accepts_gives_its_numbers(fn):
    x = torch.arange(12.0).view(4, 3)
    assert_close(frl.jit(fn)(x), fn(x), rtol=1e-6, atol=0)


def test_torch_compile_calls_a_jitted_function_as_it_is():
    double = frl.jit(lambda x: x * 2)
    assert torch.compile(lambda x: double(x) + 1, backend="eager")(ROWS).tolist() == [1, 3, 5, 7]
