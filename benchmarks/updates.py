"""Time per member-update, beside SB3, SBX and TorchRL."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.contenders import ours
from benchmarks.harness import Case, Figure, Stepper, Timing, best, interleave
from functional_rl.wrappers.precision import cpu_has_bfloat16


def _peer(module: str, function: str, *args: Any, **kwargs: Any) -> Stepper:
    # Imported here, so that a peer's libraries add to no other contender's memory.
    return getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(*args, **kwargs)


def _sbx(case: Case) -> dict[str, Any]:
    return {f"SBX, {n} updates a call": partial(_peer, "baselines", "sbx", case, n) for n in (case.delay, 40)}


def _sb3(case: Case) -> dict[str, Any]:
    return {f"SB3, {n} threads": partial(_peer, "baselines", "sb3", case, n) for n in (1, 2)}


def _torchrl(case: Case) -> dict[str, Any]:
    make = partial(_peer, "torchrl_losses", "stepper", case)
    return {
        "TorchRL, eager": partial(make, compiled=False),
        "TorchRL, compiled": partial(make, compiled=True),
    }


def _ours(case: Case) -> dict[str, Any]:
    make = partial(ours.stepper, case)
    return {f"P={case.members}": make, f"P={case.members}, plain jit": partial(make, plain=True)}


_PRODUCTS = {
    "products by torch, per MFLOP": partial(ours.products, compiled=False),
    "products by jit, per MFLOP": partial(ours.products, compiled=True),
}


def _limit(timings: dict[str, Timing], case: Case) -> float:
    micros = ours.flops(case) / 1e6 * best(timings, "products")
    print(f"  its matrix products alone, at {1e3 / best(timings, 'products'):.0f} GFLOP/s: {micros:,.1f} us")
    return micros


def _against(timings: dict[str, Timing], label: str, case: Case, targets: dict[str, Any]) -> Iterator[Figure]:
    for peer, target in targets.items():
        for name in _ours(case):
            yield Figure(f"{label}, {name}: x {peer}", best(timings, peer) / timings[name].micros, target)


def small() -> Iterator[Figure]:
    """TD3 at 64x64, batch 64."""
    many, one = Case(members=32), Case()
    timings = interleave(_ours(many) | _ours(one) | _sbx(one) | _sb3(one) | _torchrl(one) | _PRODUCTS)
    _limit(timings, one)
    yield from _against(timings, "small TD3", many, {"SBX": 3, "SB3": 20, "TorchRL": None})
    yield from _against(timings, "small TD3", one, {"SBX": 1})


def paper() -> Iterator[Figure]:
    """TD3 at 256x256, batch 256."""
    case = Case(width=256, batch=256, members=8)
    lowered = {"bfloat16": partial(ours.stepper, case, bfloat16=True)} if cpu_has_bfloat16() else {}
    timings = interleave(_ours(case) | lowered | _sbx(case) | _sb3(case) | _torchrl(case) | _PRODUCTS)
    limit = _limit(timings, case)
    yield from _against(timings, "paper TD3", case, {"SBX": 1.2, "SB3": None, "TorchRL": None})
    yield Figure("paper TD3, P=8: share of the best product rate", limit / timings["P=8"].micros, 0.85)
    if lowered:
        yield Figure("paper TD3, P=8, bfloat16: x SBX", best(timings, "SBX") / timings["bfloat16"].micros, 2)


def family() -> Iterator[Figure]:
    """SAC, DroQ, TQC and REDQ at 64x64, batch 64, P=16. SBX's TQC has two critics, so ours has too."""
    for name, delay in (("sac", 1), ("droq", 20), ("tqc", 1)):
        case = Case(name, members=16, delay=delay)
        timings = interleave({name: partial(ours.stepper, case)} | _sbx(case))
        yield Figure(f"{name}, P=16: x SBX", best(timings, "SBX") / timings[name].micros, 1.5)
    case = Case("redq", members=16, critics=10, delay=20)
    timings = interleave({"redq": partial(ours.stepper, case)} | _torchrl(case))
    yield Figure("redq, P=16: x TorchRL", best(timings, "TorchRL") / timings["redq"].micros, 8)


def simba() -> Iterator[Figure]:
    """SimBa with two blocks of 64 in each network, batch 64, P=16."""
    case = Case("simba", members=16, delay=1)
    timings = interleave({"simba": partial(ours.stepper, case)} | _sbx(case))
    yield Figure("simba, P=16: x SBX", best(timings, "SBX") / timings["simba"].micros, 1.5)
