"""Finds observations that lie outside a Discrete, MultiDiscrete or MultiBinary space.

Networks see such a value as none of the space's, or as one that the space rules out, so a run stops at it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.spaces import Observations, bounds_of

_FEW, _MOST_LISTED = 128, 4096


class _Part(NamedTuple):
    position: int
    space: Any
    low: Any
    high: Any


class DiscreteParts:
    """The parts of an observation space that hold choices. It is false if there are none."""

    def __init__(self, space: Space[object]) -> None:
        leaves = tree.leaves(Observations(space).map(lambda leaf: leaf))
        self._parts = [
            _Part(position, leaf, *(np.asarray(x, np.int64) for x in bounds_of(leaf)))
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, Discrete | MultiDiscrete | MultiBinary)
        ]
        # Python compares a few numbers in less time than NumPy takes to begin.
        self._allowed = [_allowed_everywhere(part) for part in self._parts]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def first_outside(self, leaves: Sequence[Any], rows: Any = None) -> tuple[int, InputError] | None:
        """Among the `rows` of NumPy leaves, one that is outside, with the error for it."""
        for (position, space, low, high), allowed in zip(self._parts, self._allowed, strict=True):
            leaf = leaves[position] if rows is None else leaves[position][rows]
            if leaf.size <= _FEW and allowed.issuperset(leaf.ravel().tolist()):
                continue
            wrong = (leaf < low) | (leaf > high)
            if wrong.any():
                row = int(np.argwhere(wrong)[0, 0])
                own = row if rows is None else int(np.arange(len(leaves[position]))[rows][row])
                return own, _refusal("the environment", leaf[wrong][0], space)
        return None

    def nothing_found(self, members: int, device: torch.device) -> Tensor:
        """For each member and part, `found` holds a value that was outside, or minus infinity."""
        return torch.full((members, len(self._parts)), -torch.inf, dtype=torch.float64, device=device)

    def noted(self, found: Tensor, obs: tree.Tree, counted: Tensor | None = None) -> Tensor:
        """Add observations, [P, N], to what is `found`. It can be compiled."""
        leaves, columns = tree.leaves(obs), []
        for position, _, low, high in self._parts:
            leaf = leaves[position].long()
            wrong = (leaf < torch.tensor(low, device=leaf.device)) | (
                leaf > torch.tensor(high, device=leaf.device)
            )
            if counted is not None:
                wrong = wrong & counted.view(*counted.shape, *[1] * (leaf.ndim - 2))
            columns.append(torch.where(wrong, leaf.double(), -torch.inf).flatten(1).amax(1))
        return torch.maximum(found, torch.stack(columns, 1)) if columns else found

    def refuse(self, found: Tensor, numbers: Sequence[int] | None = None) -> None:
        """`numbers` are the members', if each row is one."""
        wrong = found.isfinite().nonzero().tolist() if self._parts else []
        if wrong:
            row, column = wrong[0]
            whose = "the simulator" if numbers is None else f"the environment of member {numbers[row]}"
            raise _refusal(whose, found[row, column], self._parts[column].space)


def _allowed_everywhere(part: _Part) -> frozenset[int]:
    low, high = int(part.low.max()), int(part.high.min())
    return frozenset(range(low, min(high + 1, low + _MOST_LISTED)))


def _refusal(whose: str, value: Any, space: Any) -> InputError:
    return InputError(
        f"{whose} returned an observation with {int(value)}, outside its space {space!s:.80}, so networks "
        "would misread it. Widen the space, for an episode's last observation too, or declare a Box"
    )
