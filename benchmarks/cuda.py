"""TD3 at paper size against a plain PyTorch TD3, on a GPU; `--device cpu` rehearses it."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.contenders import ours, plain_td3
from benchmarks.harness import Case, Stepper, interleave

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--members", type=int, nargs="+", default=[1, 32], help="try 1 8 32 128 512")
    args = parser.parse_args()
    case = Case(width=256, batch=256, rows=20_000)
    makers = {"plain PyTorch": partial(plain_td3.stepper, case, args.device)}
    makers |= {
        f"P={p}": partial(ours.stepper, case._replace(members=p), device=args.device) for p in args.members
    }
    print("CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device), "per member-update:")
    timings = interleave({name: partial(_waited, make, args.device) for name, make in makers.items()})
    for members in args.members:
        target = f" (target {_TARGETS[members]}x)" if members in _TARGETS and args.device != "cpu" else ""
        print(f"P={members}: {timings['plain PyTorch'].micros / timings[f'P={members}'].micros:.2f}x{target}")


if __name__ == "__main__":
    main()
