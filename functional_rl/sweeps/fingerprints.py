"""Tells apart agents and environments that are Python objects, which a sweep's folder cannot store."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._compiler.cache import package_digest
from functional_rl._torch import TorchDispatchMode
from functional_rl.run.memory import estimate
from functional_rl.run.plan import Plan, versions
from functional_rl.run.store.checkpoints import digest


def software() -> str:
    """Fingerprints can be compared only under the same code."""
    return digest([package_digest(), versions()])


def fingerprint(plan: Plan) -> dict[str, str]:
    """The operators that the agent starts, acts and learns with, and the environment's outline."""
    found = {"environment": plan.sources.get("env_outline", "")}
    if plan.sources["recipe"] is None:
        with _Operators() as operators:
            estimate(plan)
        found["agent"] = operators.digest.hexdigest()
    return found


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Computed values are left out, since they round differently on another processor.
        is_literal = func is torch.ops.aten.lift_fresh.default and args[0].ndim == 0
        plain = [x.shape if isinstance(x, Tensor) else x for x in tree.leaves((args, kwargs))]
        facts = (
            [args[0].item()] if is_literal else [x for x in plain if isinstance(x, int | float | tuple | str)]
        )
        self.digest.update(repr((str(func), facts)).encode())
        return func(*args, **(kwargs or {}))
