"""Writes state.safetensors, in which a member that has diverged keeps its last finite state."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from functional_rl import checkpoint, tree
from functional_rl._base.errors import InputError
from functional_rl.run.store import folder
from functional_rl.tree import Tree


def finite_members(state: Tree) -> list[bool]:
    """For each member, whether its weights and the statistics that it acts with are numbers."""
    weights, statistics = state, []
    if hasattr(state, "variables"):
        weights = [x.params for x in state.variables.values()]
        moments = [x for name, x in getattr(state, "extras", {}).items() if name.endswith("_moments")]
        statistics = [[x.buffers for x in state.variables.values()], moments]
    found = np.ones(tree.leading_size(state, "the state"), bool)
    with np.errstate(all="ignore"):
        for leaf in _floats(weights):
            found &= np.isfinite(_reduced(leaf, "sum"))
        # An attention mask is infinite by design.
        for leaf in _floats(statistics):
            found &= ~np.isnan(_reduced(leaf, "max"))
    return [bool(x) for x in found]


def _floats(values: Tree) -> list[torch.Tensor]:
    return [x.reshape(len(x), -1) for x in tree.leaves(values) if x.is_floating_point() and x.numel()]


def _reduced(rows: torch.Tensor, how: str) -> np.ndarray[tuple[int], np.dtype[np.floating]]:
    # On the CPU, a large reduction of torch's would leave its threads spinning on a tape's cores.
    if not rows.is_cpu or rows.dtype == torch.bfloat16:
        rows = (rows.float().sum(1) if how == "sum" else rows.float().amax(1))[:, None]
    return getattr(rows.numpy(force=True), how)(1)  # type: ignore[no-any-return]


def saved(out: Path, like: Tree) -> list[Tree]:
    """The state in the folder, if it has one."""
    with contextlib.suppress(InputError):
        return [checkpoint.load(out / folder.STATE, like)]
    return []


def save(out: Path, state: Tree, earlier: Sequence[Tree], diverged: Sequence[int]) -> None:
    """A member that is not finite takes the first of the `earlier` states in which it is."""
    for older in earlier:
        pairs = zip(finite_members(state), finite_members(older), strict=True)
        is_taken = torch.tensor([was and not now for now, was in pairs])

        def chosen(new: torch.Tensor, old: torch.Tensor, is_taken: torch.Tensor = is_taken) -> torch.Tensor:
            return torch.where(is_taken.to(new.device).view(-1, *[1] * (new.ndim - 1)), old, new)

        state = tree.map(chosen, state, older)
    # In this order, a crash never leaves an earlier state that passes for the latest.
    if diverged:
        folder.write_json(out / folder.DIVERGED, {"members": sorted(diverged)})
    checkpoint.save(out / folder.STATE, state)
    if not diverged:
        (out / folder.DIVERGED).unlink(missing_ok=True)


def diverged_members(out: Path) -> list[int]:
    """The numbers of those whose state is from before they diverged."""
    path = out / folder.DIVERGED
    return list(folder.read_json(path).get("members", ())) if path.exists() else []
