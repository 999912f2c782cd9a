"""Random programs of loops, views, swaps and writes, compiled against the same programs run eagerly."""

import random

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler import planning, program
from functional_rl._compiler.cpu import segment
from functional_rl._scan import trees as loops

TABLE = torch.arange(36.0).view(6, 6).sin()
STATE = [torch.arange(9.0).view(3, 3).add(9 * i).cos() for i in range(3)]


def written(a, b):
    result = a.T + 1
    result[0] += b[1]
    return result


def replaced(a, b):
    result = a.clone()
    result[1:] = b[:2]
    return result


OPERATIONS = [
    lambda a, b: a,
    lambda a, b: a.T,
    lambda a, b: a.flatten().view(3, 3),
    lambda a, b: a[1].expand(3, 3),
    lambda a, b: a.unbind(1)[2].expand(3, 3),
    lambda a, b: a.clone(),
    lambda a, b: a.flip(0),
    lambda a, b: a * 0.5 + b,
    lambda a, b: a.T.sin(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.index_copy(0, torch.tensor([1]), b[:1]),
    lambda a, b: torch.cat([a, b]).cos()[2:5],
    lambda a, b: TABLE[1:4, ::2],
    lambda a, b: torch.ones(3, 3),
    lambda a, b: a * torch.ones(3, 3) + 0,
    lambda a, b: a.scatter_add(1, torch.tensor([[2, 0]]), b),
    written,
    replaced,
]


def random_function(seed, depth=0, outside=(), by_member=False):
    """It maps [3, 3] tensors to three others, and may also use those from `outside`."""

    def fn(values):
        draw, given, values = random.Random(seed), list(values), [*outside, *values]
        for _ in range(draw.randrange(5)):
            kind, inner_seed, count = draw.random(), draw.random(), draw.randrange(3)
            if depth == 2 or kind > 0.4:
                values.append(draw.choice(OPERATIONS)(draw.choice(values), draw.choice(values)))
            elif kind > 0.1 or by_member:
                values += scanned(
                    random_function(inner_seed, depth + 1, values[-2:], by_member), draw, values, count
                )
            else:
                values += for_members(random_function(inner_seed, depth + 1, values[-1:], True), draw, values)
        return [draw.choice([*values[-4:], x]) for x in (given * 3)[:3]]

    return fn


def scanned(fn, draw, values, count):
    def body(carry, x):
        results = fn([*carry, x.expand(3, 3)])
        return results[:count], results[2][0]

    last, ys = frl.scan(body, draw.choices(values[-4:], k=count), draw.choice(values))
    return [ys, *last]


def for_members(fn, draw, values):
    def each(*stacks):
        members = [fn([x[i].expand(3, 3) for x in stacks]) for i in range(len(stacks[0]))]
        return [stacks[0], *(torch.stack([results[i][1] for results in members]) for i in range(2))]

    return loops.by_member(each, *draw.choices(values[-4:], k=2))


def check(seed, donate):
    fn = random_function(seed)
    compiled, state, expected = frl.jit(fn, donate=donate), [x.clone() for x in STATE], STATE
    first = list(state)
    for _ in range(2):
        state, expected = compiled(state), fn(expected)
        assert_close(state, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"seed {seed}: {text}")
    assert all(map(torch.equal, first, STATE))


@pytest.fixture
def always_by_member(monkeypatch):
    monkeypatch.setattr(program, "fills_threads", lambda members: True)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow if n > 3 else ()) for n in range(100)]
)
def test_random_programs(always_by_member, seed, donate):
    check(seed, donate)


def test_the_random_programs_catch_a_place_that_is_overwritten_too_soon(always_by_member, monkeypatch):
    monkeypatch.setattr(
        planning._Planner, "preferred_if_free", lambda self, node, index: self.preferred_places.get(node)
    )
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(100):
            check(seed, True)


def shuffle(seed):
    """Every part of the state becomes one or two operations away from some other part."""

    def fn(state):
        draw, values = random.Random(seed), list(state)
        for _ in state:
            values.append(draw.choice(OPERATIONS)(draw.choice(values), draw.choice(values)))
        return draw.choices(values, k=len(state))

    return fn


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow if n > 1 else ()) for n in range(30)]
)
def test_the_parts_of_a_state_stay_apart(seed, donate):
    state = [x + i for i in range(4) for x in STATE]
    results = frl.jit(shuffle(seed), donate=donate)(state)
    assert_close(results, shuffle(seed)(state))
    fresh = [x.data_ptr() for x in results if not any(x is given for given in state)]
    assert len({*fresh, *(x.data_ptr() for x in state)}) == len(fresh) + len(state)


@pytest.mark.parametrize(
    "fn",
    [
        lambda s: [s[1], s[0] + 1, s[0]],
        lambda s: [s[1], s[2], s[0].index_copy(0, torch.tensor([1]), s[1][:1])],
    ],
    ids=["swap", "scatter"],
)
def test_the_parts_of_a_donated_state_may_trade_places(fn):
    assert_close(frl.jit(fn, donate=True)(STATE), fn(STATE))


def test_a_scan_and_its_gradient():
    def loss(weight, xs):
        return frl.scan(lambda h, x: ((h @ weight + x).tanh(), h.sum()), xs[0], xs)[1].square().sum()

    slopes = torch.func.grad_and_value(loss, (0, 1))
    assert_close(frl.jit(slopes)(*STATE[:2]), slopes(*STATE[:2]))


def test_a_donated_carry_is_never_copied(monkeypatch):
    copied, usual = [], segment.copy
    monkeypatch.setattr(segment, "copy", lambda *args: copied.append(args) or usual(*args))

    def run(state):
        def outer(carry, _):
            table, count = carry[0] + 1, carry[1]
            return [table, frl.scan(lambda n, row: (n + row.sum(), None), count, table)[0]], None

        return frl.scan(outer, state, length=4)[0]

    state = [torch.zeros(3, 3), torch.zeros(())]
    assert_close(frl.jit(run, donate=True)(state), run(state))
    assert not copied
