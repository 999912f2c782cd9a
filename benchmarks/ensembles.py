"""Ensembles of ordinary modules against a loop over them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import functional_rl as frl
from benchmarks.harness import ACTIONS, OBSERVATIONS, Figure, Stepper, interleave


def _mlp(width: int, regularized: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (OBSERVATIONS, width):
        extra = [nn.BatchNorm1d(width), nn.Dropout(0.1)] if regularized else []
        layers += [nn.Linear(inputs, width), *extra, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, ACTIONS))


def _training(way: str, members: int, width: int, regularized: bool) -> Stepper:
    x, y = torch.randn(width, OBSERVATIONS), torch.randn(width, ACTIONS)
    if way == "loop":
        modules = [_mlp(width, regularized) for _ in range(members)]
        pairs = [(module, torch.optim.Adam(module.parameters())) for module in modules]

        def loop() -> None:
            for module, optimizer in pairs:
                optimizer.zero_grad()
                nn.functional.mse_loss(module(x), y).backward()
                optimizer.step()

        return Stepper(loop, 1)
    network, adam = (
        frl.ensemble(partial(_mlp, width, regularized), members),
        frl.optim.per_member(frl.optim.adam()),
    )

    def update(state: tuple, x: torch.Tensor, y: torch.Tensor) -> tuple:
        (params, buffers), moments, key = state
        key, dropout_key = frl.split(key)

        def loss(params: dict) -> tuple:
            output, updated = network.apply_train(frl.Variables(params, buffers), x, key=dropout_key)
            return (output - y).square().mean((1, 2)).sum(), updated.buffers

        grads, new_buffers = torch.func.grad(loss, has_aux=True)(params)
        params, moments = adam.update(grads, moments, params, 1e-3)
        return frl.Variables(params, new_buffers), moments, key

    variables, run = network.init(frl.key(0)), frl.jit(update) if way == "jit" else update
    state = (variables, adam.init(variables.params), frl.key(1))

    def step() -> None:
        nonlocal state
        state = run(state, x, y)

    return Stepper(step, 1)


def _acting(way: str, members: int) -> Stepper:
    obs = torch.randn(members, 1, OBSERVATIONS)
    torch.set_grad_enabled(False)
    if way == "loop":
        modules = [_mlp(64) for _ in range(members)]
        return Stepper(lambda: [module(own) for module, own in zip(modules, obs, strict=True)], 1)
    network = frl.ensemble(partial(_mlp, 64), members)
    variables, run = (
        network.init(frl.key(0)),
        frl.jit(network.apply_each) if way == "jit" else network.apply_each,
    )
    return Stepper(lambda: run(variables, obs), 1)


def ensembles() -> Iterator[Figure]:
    """One Adam step of several MLPs at a batch as large as their width, and one action from each of 64."""
    jobs = {
        "train 32 of 64x64": (partial(_training, members=32, width=64, regularized=False), 5),
        "train 32 of 64x64, BatchNorm and Dropout": (
            partial(_training, members=32, width=64, regularized=True),
            3,
        ),
        "train 2 of 64x64": (partial(_training, members=2, width=64, regularized=False), None),
        "train 8 of 512x512": (partial(_training, members=8, width=512, regularized=False), None),
        "act 64 of 64x64": (partial(_acting, members=64), 10),
    }
    for name, (make, target) in jobs.items():
        loop, eager, jit = interleave(
            {f"{name[:26]}, {way}": partial(make, way) for way in ("loop", "eager", "jit")}
        ).values()
        yield Figure(f"{name}, eager: x loop", loop.micros / eager.micros)
        yield Figure(f"{name}, jit: x loop", loop.micros / jit.micros, target)
