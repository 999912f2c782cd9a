"""On a GPU: TD3's update against plain PyTorch's, and whole steps on pure environments.

`--device cpu` rehearses it.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import torch

import functional_rl as frl
from benchmarks.collection import loop_of
from benchmarks.contenders import ours, plain_td3
from benchmarks.harness import Case, Stepper, interleave
from benchmarks.whole_runs import TASKS

_TARGETS = {1: 1.3, 32: 10.0}


def _waited(make: Callable[[], Stepper], device: str) -> Stepper:
    """Queue many steps and then wait, as a training loop that rarely reads from the GPU does."""
    inner, count = make(), 1 if device == "cpu" else 20

    def step() -> None:
        for _ in range(count):
            inner.step()
        if device != "cpu":
            torch.cuda.synchronize()

    return Stepper(step, count * inner.updates)


def _pure_steps(name: str, members: int, device: str) -> Stepper:
    task = TASKS[name]
    loop = loop_of(
        frl.Recipe(name, task.arguments), f"frl/{task.env}", seeds=members, device=device, **task.options
    )
    steps = 128 * loop.stride

    def advance() -> None:
        stop = loop.step + steps
        while loop.step < stop:
            loop.advance(stop)

    while loop.step < 4096:
        advance()
    return Stepper(advance, members * steps)


def _time_updates(populations: list[int], device: str) -> None:
    case = Case(width=256, batch=256, rows=20_000)
    makers = {"plain PyTorch": partial(plain_td3.stepper, case, device)}
    makers |= {f"P={p}": partial(ours.stepper, case._replace(members=p), device=device) for p in populations}
    print("CPU" if device == "cpu" else torch.cuda.get_device_name(device), "per member-update:")
    timings = interleave({name: partial(_waited, make, device) for name, make in makers.items()})
    for members in populations:
        target = f" (target {_TARGETS[members]}x)" if members in _TARGETS and device != "cpu" else ""
        print(f"P={members}: {timings['plain PyTorch'].micros / timings[f'P={members}'].micros:.2f}x{target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--members", type=int, nargs="*", default=[1, 32], help="try 1 8 32 128 512")
    parser.add_argument("--pure-members", type=int, nargs="*", default=[1, 64, 2048], help="for whole steps")
    args = parser.parse_args()
    if args.members:
        _time_updates(args.members, args.device)
    for name, members in itertools.product(("ppo", "td3"), args.pure_members):
        make = partial(_waited, partial(_pure_steps, name, members, args.device), args.device)
        [timing] = interleave({f"{name} on a pure environment, P={members}": make}).values()
        print(f"  {1e6 / timing.micros:,.0f} steps per second, of all members together")


if __name__ == "__main__":
    main()
