"""Tensors that are more than their memory: right, or refused, whether they are passed or closed over."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import functional_rl as frl

X = torch.tensor([-1.0, 2.0])
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of|Sparse CSR")


class Labelled(torch.Tensor):
    label = "it computes as any tensor does"


class Halving(torch.Tensor):
    def __mul__(self, other):
        return torch.mul(self, other / 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.masked.masked_tensor(X, X > 0), "MaskedTensor"),
        (lambda: TwoTensor(X, -X), "TwoTensor"),
        (lambda: X.as_subclass(Halving), "overrides __mul__"),
        (X.to_sparse, "sparse"),
        (X[None].to_sparse_csr, "sparse"),
        (X.to_mkldnn, "sparse"),
        (lambda: torch.nested.nested_tensor([X, X[:1]]), "nested"),
        (lambda: torch._efficientzerotensor(2), "lazy"),
    ],
)
def test_a_special_tensor_is_refused_even_after_a_plain_one(make, cause):
    double = frl.jit(lambda x: x * 2.0)
    double(X)
    with pytest.raises(frl.InputError, match=cause):
        double(make())


def test_a_special_tensor_that_is_closed_over_is_refused():
    conjugate = torch.complex(X, X).conj()
    with pytest.raises(frl.InputError, match="closes over a lazy one"):
        frl.jit(lambda x: (x * conjugate).imag)(X)


def test_other_kinds_give_what_a_plain_tensor_does():
    double = frl.jit(lambda x: x * 2.0)
    with torch.inference_mode():
        made_for_inference = X + 0
    negated = torch.complex(X, -X).conj().imag
    for x in (
        X,
        X.as_subclass(Labelled),
        nn.Parameter(X, False),
        negated,
        torch._neg_view(-X),
        made_for_inference,
    ):
        assert double(x).tolist() == [-2, 4]


@pytest.fixture
def model():
    return nn.Linear(2, 2)


@pytest.mark.parametrize("first_call", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "then", [lambda y: y, lambda y: frl.jit(torch.sin)(y * 2)], ids=["direct", "passed on"]
)
def test_a_lost_gradient_is_refused_when_it_is_asked_for(model, first_call, then, compiles):
    jitted = frl.jit(model)
    with first_call():
        jitted(X)
    result = then(jitted(X))
    assert_close(result, then(model(X).detach()))
    for backward in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, model.weight)):
        with pytest.raises(frl.InputError, match="closes over tensors that require them"):
            backward(then(jitted(X)).sum() + model.weight.square().sum())
    assert compiles.count(model) == 1


def test_a_result_that_has_no_gradient_anyway_is_a_constant(model):
    jitted = frl.jit(lambda x: (model(x), model(x).detach(), x + 1))
    assert [y.requires_grad for y in jitted(X)] == [True, False, False]
    with torch.no_grad():
        assert not jitted(X)[0].requires_grad
    model.requires_grad_(False)
    assert not jitted(X)[0].requires_grad
    model.bias.requires_grad_()
    assert jitted(X)[0].requires_grad


def test_an_argument_with_a_gradient_of_its_own_is_refused(model):
    with pytest.raises(frl.InputError, match="detach its inputs"):
        frl.jit(torch.neg)(frl.jit(model)(X) + model.bias)


def test_a_run_may_close_over_a_module_with_parameters(tmp_path):
    encoder, base = nn.Linear(3, 3), frl.from_module(lambda: nn.Linear(3, 1))
    actor = frl.Network(
        base.init, lambda v, xs, key, training: base.forward(v, (encoder(*xs),), key, training)
    )
    env = frl.envs.Environments("Pendulum-v1", [0])
    agent = frl.agents.td3(env.observation_space, env.action_space, hidden=(4,), actor=actor)
    short = {"steps": 6, "warmup": 2, "batch_size": 2, "eval_episodes": 1, "quiet": True}
    assert frl.train(agent, "Pendulum-v1", out=tmp_path, **short).state.step.tolist() == [4]
