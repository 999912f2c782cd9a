"""`frl.debug.print` shows the same lines, worked out on paper, however a function is transformed."""

import dataclasses

import pytest
import torch
from gymnasium.spaces import Box
from torch.func import grad, vmap

import functional_rl as frl
from functional_rl._compiler import program, tracing
from functional_rl._scan.layout import flatten

BOX = Box(-1, 1, (1,))


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


@pytest.fixture(params=["eager", "jit"])
def staged(request):
    return frl.jit if request.param == "jit" else lambda fn: fn


def doubled(x):
    frl.debug.print("x = {}", x)
    return 2 * x


def product(w):
    def body(total, x):
        frl.debug.print("{total} * {w} + {x}", total=total, w=w, x=x)
        return total * w + x, None

    return frl.scan(body, torch.tensor(1.0), torch.tensor([1.0, 2.0]))[0]


def test_values_trees_and_specs(staged, lines):
    def show(x):
        frl.debug.print("{} {:.2f} {q[1]} {n:03d} {q.shape}", x[0, 0], x, q=x, n=7)
        frl.debug.print("{0}", {"b": (x[0] > 1, None), "a": [x[1, 0].long(), "s"]})
        frl.debug.print("{v}", v=frl.Variables({"w": x[1].bfloat16()}, {}))
        frl.debug.print("no values")

    staged(show)(torch.tensor([[0.1, 2.0], [3.0, 4.5]]))
    assert lines() == [
        "0.1 [[0.10, 2.00], [3.00, 4.50]] [3.0, 4.5] 007 (2, 2)",
        "{'b': ([False, True], None), 'a': [3, 's']}",
        "Variables(params={'w': [3.0, 4.5]}, buffers={})",
        "no values",
    ]


def test_text_is_printed_as_text(staged, lines):
    text = '%s %n "); \\n */ é {{x}} {name} {x}'
    staged(lambda x: frl.debug.print(text, x=x, name="{x}"))(torch.tensor(1))
    assert lines() == ['%s %n "); \\n */ é {x} {x} 1']


def test_every_call_prints_in_order_and_nothing_is_pruned_or_merged(staged, lines):
    def step(x):
        y = x + 1
        frl.debug.print("{}", y)
        frl.debug.print("{}", y)
        frl.scan(lambda _, row: (doubled(row), None), 0.0, x)
        frl.debug.print("{}", y.mul_(2))

    step = staged(step)
    step(torch.tensor([0.0, 1.0]))
    step(torch.tensor([2.0, 3.0]))
    first = ["[1.0, 2.0]", "[1.0, 2.0]", "x = 0.0", "x = 1.0", "[2.0, 4.0]"]
    assert lines() == [*first, "[3.0, 4.0]", "[3.0, 4.0]", "x = 2.0", "x = 3.0", "[6.0, 8.0]"]


def test_a_print_of_a_donated_state_does_not_overtake_an_earlier_one(lines):
    def step(state):
        new = state[0] + 1
        frl.debug.print("new {}", new)
        frl.debug.print("old {}", state[0])
        return [new]

    frl.jit(step, donate=True)([torch.zeros(2)])
    assert lines() == ["new [1.0, 1.0]", "old [0.0, 0.0]"]


def test_vmap_labels_each_member_even_where_they_share_a_value(staged, lines):
    def inner(a, b):
        frl.debug.print("{} {}", a, b)
        return a

    staged(vmap(vmap(inner, (0, None)), (None, 0)))(torch.tensor([1, 2]), torch.tensor([3, 4]))
    assert lines() == ["[0, 0] 1 3", "[0, 1] 2 3", "[1, 0] 1 4", "[1, 1] 2 4"]


def test_the_backward_pass_of_a_scan_does_not_print_again(staged, lines):
    # The result is w * w + w + 2.
    assert staged(vmap(grad(product)))(torch.tensor([2.0, 3.0])).tolist() == [5, 7]
    assert lines() == [
        "[0] 1.0 * 2.0 + 1.0",
        "[1] 1.0 * 3.0 + 1.0",
        "[0] 3.0 * 2.0 + 2.0",
        "[1] 4.0 * 3.0 + 2.0",
    ]


def test_a_scan_that_is_traced_twice_prints_once(staged, lines):
    weight = torch.tensor(2.0, requires_grad=True)
    staged(lambda x: product(weight) + x)(torch.ones(()))
    assert lines() == ["1.0 * 2.0 + 1.0", "3.0 * 2.0 + 2.0"]


def test_an_empty_scan_prints_nothing(staged, lines):
    staged(lambda x: frl.scan(lambda c, row: (c, doubled(row)), 0.0, x))(torch.zeros(0))
    assert lines() == []


def in_a_scan(fn):
    return lambda w: frl.scan(lambda total, x: (total + fn(w + x), None), 0.0, torch.tensor([0.0, 1.0]))[0]


def in_a_vmap(fn):
    return lambda w: vmap(fn)(w + torch.tensor([0.0, 1.0])).sum()


NESTINGS = {"scan": in_a_scan, "vmap": in_a_vmap, "grad": lambda fn: lambda w: grad(fn)(w) * w}


@pytest.mark.slow
@pytest.mark.parametrize("inner", NESTINGS)
@pytest.mark.parametrize("middle", NESTINGS)
@pytest.mark.parametrize("outer", NESTINGS)
def test_any_nesting_prints_as_eager_code_does(lines, outer, middle, inner):
    fn = NESTINGS[outer](NESTINGS[middle](NESTINGS[inner](product)))
    expected, printed = fn(torch.tensor(2.0)), lines()
    assert len(printed) == 2 * 2 ** sum(x != "grad" for x in (outer, middle, inner))
    assert frl.jit(fn)(torch.tensor(2.0)) == expected
    assert lines() == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(()),), "takes a text first"),
        (("{q}",), "KeyError: 'q'"),
        (("{:d}", torch.ones(())), "Unknown format code"),
        (("q =", torch.ones(())), "has no such field"),
        (("{}", torch.nn.Identity()), "got a Identity"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(frl.InputError, match=message):
        frl.debug.print(*arguments)


def test_a_gpu_refuses_with_the_line():
    trace = tracing.trace(
        tracing.Call(doubled, *flatten(((torch.ones(()),), {})), torch.device("cpu"), False), None
    )
    with pytest.raises(frl.InputError, match=r"cannot be compiled for a GPU.*test_debug.py"):
        program.build(trace, [], torch.device("cuda"), donate=False)


@pytest.mark.slow
def test_a_policy_that_prints_can_be_exported(lines):
    class Loud(torch.nn.Linear):
        def forward(self, x):
            return super().forward(doubled(x))

    agent = frl.agents.td3(BOX, BOX, hidden=(4,), actor=frl.from_module(lambda: Loud(1, 1)))
    assert lines() == []
    state, obs = agent.init(frl.key(0)), torch.ones(1, 1)
    policy = frl.export(agent, state, BOX)
    lines()
    torch.testing.assert_close(policy(obs), agent.act(state, obs))
    assert lines() == ["x = [[1.0]]"]


def counting_run(out, show, **options):
    """Each member's reward is its own `pay`, which is also its critic's target."""

    def step(count, action, key, settings):
        show("step {} pays {}", count, settings["pay"])
        return count + 1, action, settings["pay"], False

    def loss(prediction, target):
        show("target {:.0f}", target)
        return (prediction - target).square()

    env = frl.pure.Env(
        lambda key, settings: (0, torch.zeros(1)), step, BOX, BOX, 4, {"pay": frl.Setting(1.0)}
    )
    agent = frl.agents.td3(BOX, BOX, hidden=(8,), num_critics=1, policy_delay=1, critic_loss=loss)
    sizes = {"steps": 4, "warmup": 2, "batch_size": 2, "eval_episodes": 1, "quiet": True}
    settings = [{"pay": 10.0, "gamma": 0.0}, {"pay": 20.0, "gamma": 0.0}]
    return frl.train(agent, env, settings=settings, out=out, **sizes, **options)


@pytest.mark.parametrize("way", ["by-member", "batched", "sequential", "eager", "debug"])
@pytest.mark.slow_unless("by-member")
def test_a_run_prints_each_step_and_update_once_and_learns_the_same(tmp_path, lines, monkeypatch, way):
    monkeypatch.setattr(program, "fills_threads", lambda members: way != "batched")
    options = {"sequential": {"sequential": True}, "eager": {"jit": False}, "debug": {"debug": True}}.get(
        way, {}
    )
    state, printed = counting_run(tmp_path / "loud", frl.debug.print, **options).state, lines()
    for member, pay in enumerate((10, 20)):
        own = [line.partition("] ")[2] for line in printed if line.startswith(f"[{member}")]
        steps, update = [f"step {i} pays {pay}.0" for i in range(4)], f"target [{pay}, {pay}]"
        evaluation = own[6:]
        assert own[:6] == [*steps[:3], update, steps[3], update]
        assert set(steps) <= set(evaluation) and update not in evaluation
    assert all(line.startswith("[") for line in printed)
    silent = counting_run(tmp_path / "silent", lambda *values: None, **options).state
    assert all(map(torch.equal, frl.tree.leaves(state), frl.tree.leaves(silent)))


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.slow_unless("False")
def test_a_jitted_population_names_its_members(lines, monkeypatch, sequential):
    monkeypatch.setattr(program, "fills_threads", lambda members: True)
    agent = frl.agents.td3(BOX, BOX, hidden=(4,))
    agent = dataclasses.replace(agent, train_step=lambda state, batch: doubled(state) + batch)
    step = frl.jit(frl.population(agent, sequential=sequential).train_step)
    assert step(torch.tensor([1, 2, 3]), torch.tensor([1, 1, 1])).tolist() == [3, 5, 7]
    assert lines() == ["[0] x = 1", "[1] x = 2", "[2] x = 3"]
