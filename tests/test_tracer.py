"""The tracer, with one test for each private torch API that it rests on."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import functional_rl as frl
from functional_rl._base.tracer import shapes
from functional_rl._base.tracer.recording import trace
from functional_rl._base.tracer.traced import has_values

aten = torch.ops.aten
X = torch.tensor([-1.0, 2.0])


def operators(fn, *examples):
    return [node.target for node in trace(fn, examples).nodes if node.op == "call_function"]


def test_operators_are_recorded_and_equal_examples_stay_apart():
    graph = trace(lambda a, b: [a - b], [X, X])
    assert operators(torch.sub, X, X) == [aten.sub.Tensor]
    assert torch.fx.GraphModule(torch.nn.Module(), graph)(3 * X, X)[0].tolist() == [-2, 4]


def test_has_values_tells_real_tensors_from_stand_ins():
    seen = []

    def look(x):
        seen.append((has_values(x), has_values(X)))
        return [x]

    trace(look, [X])
    torch.vmap(look)(X)
    with FakeTensorMode():
        look(torch.ones(2))
    assert seen == [(False, True)] * 3 and not has_values(1.0)


def test_composite_operators_are_broken_up_in_inference_mode_too():
    def linear(x):
        with torch.inference_mode():
            return torch.nn.functional.linear(x, x.T.reshape(2, 2))

    assert aten.mm.default in operators(linear, torch.eye(2))


@pytest.mark.parametrize("most", [shapes._MOST_ELEMENTS, 0], ids=["made-up numbers", "fake tensors"])
def test_results_have_eagers_shapes_strides_and_dtypes(monkeypatch, most):
    def fn(x):
        whole = x.long()
        results = (
            x.T * 2,
            x.T.sum(0),
            7 % whole,
            x[whole],
            torch.linalg.inv(x[:, :2]),
            x.T.clone().t_().unsqueeze_(0),
        )
        return [(y.shape, y.stride(), y.dtype) for y in results]

    monkeypatch.setattr(shapes, "_MOST_ELEMENTS", most)
    monkeypatch.setattr(shapes, "_remembered", {})
    x, seen = torch.tensor([[1.0, 1.5, 1.0], [1.0, 1.0, 1.0]]), []
    trace(lambda x: seen.extend(fn(x)), [x])
    assert seen == fn(x)


def test_a_tensor_larger_than_memory_is_traced():
    assert operators(lambda x: (x[:, None] * x + torch.zeros(10**6, 10**6)).sum(), torch.ones(10**6))


def test_numbers_that_follow_from_constants_can_be_read_until_they_are_spoiled():
    def fn(x, spoil):
        count = torch.tensor(2.0) * 3
        count += 1
        if spoil:
            count.view(1).add_(x[:1])
        return copy.deepcopy(x) * count.item() + len(torch.tensor([True]).nonzero())

    assert frl.jit(fn)(X, False).tolist() == [-6, 15]
    with pytest.raises(frl.InputError, match="cannot read"):
        frl.jit(fn)(X, True)


def test_autocasts_copies_of_weights_stay_out_of_the_trace():
    weight = torch.nn.Parameter(torch.eye(2))
    product = frl.jit(lambda x: x[None] @ weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert (X[None] @ weight).tolist() == product(X).tolist() == [[-1, 2]]
        weight.data.mul_(2)
        assert product(X).tolist() == [[-2, 4]]


def leak(x):
    seen = []
    frl.scan(lambda carry, row: (seen.append(carry + row) or seen[0], None), x[0], x)
    return seen[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot read"),
        (lambda x: torch.tensor([x[0], x[1]]), "torch.stack"),
        (lambda x: x.tolist(), "cannot read"),
        (lambda x: x.numpy(), "NumPy"),
        (lambda x: x.add_(1), "writes to an input"),
        (lambda x: X.add_(x), "from outside"),
        (lambda x: x + torch.rand(2), "generator"),
        (lambda x: x.clone().resize_(3), "other memory"),
        (lambda x: torch.cond(x.sum() > 0, torch.neg, torch.sin, (x,)), "cond; use torch.where"),
        (lambda x: frl.scan(lambda carry, row: (carry.repeat(2), None), x, x), "must return a carry"),
    ],
)
def test_a_refusal_names_the_users_file_and_line(fn, message):
    with pytest.raises(frl.InputError, match=rf"{message}.*at {__file__}:{fn.__code__.co_firstlineno}\)$"):
        frl.jit(fn)(X)


def test_a_leak_names_the_line_that_made_the_tensor():
    with pytest.raises(
        frl.InputError, match=rf"used after.*at {__file__}:{inspect.getsourcelines(leak)[1] + 2}\)$"
    ):
        frl.jit(leak)(X)


def test_another_error_keeps_its_type_and_eagers_words_and_gains_the_line():
    def fn(x):
        return x @ torch.ones(3, 3)

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        frl.jit(fn)(X)
    assert raised.value.__notes__ == [f"jit was tracing {__file__}:{fn.__code__.co_firstlineno + 1}"]


def test_a_users_recipe_trains_without_the_imports_that_take_seconds(tmp_path):
    script = """if True:
        import sys, torch, functional_rl as frl
        env = frl.pure.pendulum()
        agent = frl.agents.sac(env.observation_space, env.action_space, hidden=(4,))
        frl.train(agent, env, out=sys.argv[1], steps=4, warmup=2, batch_size=2, eval_episodes=1, quiet=True)
        print({"sympy", "torch._dynamo", "torch._inductor"} & sys.modules.keys())
        # Torch's own gradients are left as they were.
        print(torch.func.grad(torch.sin)(torch.zeros(())).item())
        print(torch._functorch.eager_transforms.torch is torch)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "run"], capture_output=True, text=True)
    assert done.stdout == "set()\n1.0\nTrue\n", done.stderr
