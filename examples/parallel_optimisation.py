"""Eight networks with eight rates under torchopt: two ways to take gradients, and two traps."""

import timeit

import torch
import torchopt
from torch import nn

import functional_rl as frl

networks = frl.ensemble(lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)), 8)
variables = networks.init(frl.key(0))
x = frl.random.normal(frl.key(1), (64, 4))
y = x.sum(1, keepdim=True).sin()


def losses(params):
    return (networks.apply(variables._replace(params=params), x) - y).square().mean((1, 2))


# The sum over members gives each member the gradient that it would have had alone.
def by_func_grad(params):
    return torch.func.grad(lambda p: losses(p).sum())(params)


def by_autograd(params):
    leaves = {name: value.detach().requires_grad_() for name, value in params.items()}
    return dict(zip(leaves, torch.autograd.grad(losses(leaves).sum(), list(leaves.values())), strict=True))


params, grads = variables.params, by_func_grad(variables.params)
ways = {"autograd.grad": by_autograd, "func.grad": by_func_grad, "jit(func.grad)": frl.jit(by_func_grad)}
for name, way in ways.items():
    frl.testing.assert_trees_close(way(params), grads)
    seconds = min(timeit.repeat(lambda way=way: way(params), number=10, repeat=3)) / 10
    print(f"{name:>14}: {seconds * 1e6:6.0f} microseconds")

# Trap: torchopt works in place unless it is told otherwise.
raw = torchopt.adam(1e-3)
old_state = raw.init(params)
raw.update(frl.tree.map(torch.clone, grads), old_state)
assert old_state[0].mu[0].any()  # the old state's moments are no longer zero

# Trap: one norm over stacked gradients lets a large member shrink the step of a small one.
clip = frl.optim.clipped(frl.optim.sgd(), 1.0)
start, uneven = torch.zeros(2, 1), torch.tensor([[100.0], [0.1]])
for name, optimizer in {"one norm": clip, "per member": frl.optim.per_member(clip)}.items():
    steps = -optimizer.update(uneven, optimizer.init(start), start, 1.0)[0].flatten()
    print(f"{name:>14}: steps of {steps[0]:.3f} and {steps[1]:.3f}")

optimizer = frl.optim.per_member(frl.optim.clipped(frl.optim.from_torchopt(torchopt.adamw), 1.0))
rates, moments = torch.logspace(-4, -1.5, 8), optimizer.init(params)
step = frl.jit(lambda params, moments, rates: optimizer.update(by_func_grad(params), moments, params, rates))
for _ in range(100):
    params, moments = step(params, moments, rates)
for rate, loss in zip(rates, losses(params), strict=True):
    print(f"lr {rate:.1e}: loss {loss:.3f}")
assert (losses(params) < losses(variables.params)).all()
