"""`PrioritizedReplay`: proportional prioritized replay (Schaul et al., 2016)."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import random
from functional_rl.data.memory import check_fits
from functional_rl.data.replay import Replay
from functional_rl.errors import InputError
from functional_rl.types import Transition

_BRANCHES = 32
_SMALLEST_ERROR = 1e-6
# For each row: its priority, and whether that has changed since the last snapshot.
PRIORITY_BYTES = 9


class PrioritizedReplay(Replay):
    """A `Replay` that draws a row in proportion to `(|error| + 1e-6) ** alpha`.

    A new row gets its member's highest priority so far. A batch's `weight` is
    `(size * probability) ** -beta`, divided by the largest in its minibatch. `beta` is a tensor:
    change it in place, with `anneal` or `replay.beta.fill_(value)`.
    """

    _READ_WHEN_TRACED = (*Replay._READ_WHEN_TRACED, "beta", "_levels")

    def __init__(
        self,
        example: Transition,
        capacity: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        n_step: int = 1,
        directory: str | Path | None = None,
    ) -> None:
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise InputError(f"alpha and beta must be in [0, 1], got {alpha} and {beta}")
        super().__init__(example, capacity, n_step=n_step, directory=directory)
        self.alpha, self._first_beta = alpha, beta
        self.beta = torch.tensor(float(beta), device=self.device)
        self.highest = torch.ones(self.members, dtype=torch.float64, device=self.device)
        # A wide sum tree per member, leaves first. Each level is [P, nodes, branches].
        self._levels: list[Tensor] = []
        size = self.members * capacity * PRIORITY_BYTES
        check_fits("the replay's table of priorities", size, self.device, "lower the replay size")
        self._reprioritized = torch.zeros(self.members * capacity, dtype=torch.bool, device=self.device)
        nodes = capacity
        while nodes > 1:
            nodes = -(-nodes // _BRANCHES)
            self._levels.append(self.highest.new_zeros(self.members, nodes, _BRANCHES))

    def add(self, transitions: Transition, valid: NDArray[Any] | None = None) -> Tensor:
        """As `Replay.add`; the new rows are the likeliest to be drawn."""
        rows = super().add(transitions, valid)
        self.set_priorities(rows, self.highest[rows // self.capacity])
        return rows

    def update_priorities(self, rows: Tensor, errors: Tensor) -> None:
        """Set the priorities of `rows`, from `draw`, by their TD errors. A repeated row takes its largest."""
        if errors.shape != rows.shape:
            raise InputError(
                f"errors must have the shape of rows, {list(rows.shape)}, got {list(errors.shape)}"
            )
        # A diverged member must still be able to draw.
        sizes = errors.detach().to(self.device).abs().nan_to_num(1.0, 1.0).double()
        priorities = (sizes + _SMALLEST_ERROR) ** self.alpha
        self.highest.scatter_reduce_(0, rows.flatten() // self.capacity, priorities.flatten(), "amax")
        self.set_priorities(rows.flatten(), priorities.flatten())

    def anneal(self, progress: float) -> None:
        """Move `beta` in a straight line from its first value to 1, as `progress` goes from 0 to 1."""
        self.beta.fill_(self._first_beta + (1 - self._first_beta) * min(progress, 1.0))

    def priorities(self, rows: Tensor) -> Tensor:
        """The priorities of `rows`, which already include the exponent."""
        return self._levels[0].flatten(1)[rows // self.capacity, rows % self.capacity]

    def set_priorities(self, rows: Tensor, priorities: Tensor) -> None:
        """The inverse of `priorities`, for flat `rows`."""
        self._reprioritized.index_fill_(0, rows, True)
        member, place = rows // self.capacity, rows % self.capacity
        for level in self._levels:
            slots = member * level[0].numel() + place
            level.view(-1).scatter_reduce_(0, slots, priorities, "amax", include_self=False)
            # Sums are made anew, never adjusted, so that rounding cannot build up.
            priorities = level.view(-1, _BRANCHES).index_select(0, slots // _BRANCHES).sum(-1)
            place = place // _BRANCHES

    def draw(self, keys: Tensor, shape: Sequence[int]) -> Tensor:
        """The rows that `sample` takes for these keys."""
        self._check_can_draw(keys)
        member = torch.arange(self.members, device=self.device).view(-1, *[1] * len(shape))
        unit = random.integers(keys.to(self.device), shape, 0, 1 << 53).double() * 2.0**-53
        left = unit * self._levels[-1].sum((1, 2)).view_as(member)
        place = torch.zeros_like(left, dtype=torch.int64)
        branches = torch.arange(_BRANCHES, device=self.device)
        for level in reversed(self._levels):
            children = level[member, place]
            before = children.cumsum(-1) - children
            # The last child that starts at or before the point; never an empty one, even after rounding.
            child = torch.where((before <= left.unsqueeze(-1)) & (children > 0), branches, 0).amax(-1)
            left = (left - before.gather(-1, child.unsqueeze(-1)).squeeze(-1)).clamp(min=0)
            place = place * _BRANCHES + child
        return member * self.capacity + place

    def gather(self, rows: Tensor) -> Transition:
        """The transitions that start at `rows`, with their importance weights."""
        priorities = self.priorities(rows)
        # The first axis is the members, never a minibatch.
        lowest = priorities.amin(-1, keepdim=True) if rows.ndim > 1 else priorities
        weight = (lowest / priorities).float() ** self.beta
        return super().gather(rows)._replace(weight=weight)

    def _changes(self, new: Tensor, continued: Tensor) -> dict[str, list[Tensor]]:
        rows = self._reprioritized.nonzero()[:, 0]
        self._reprioritized.zero_()
        own = {"priority": [rows, self.priorities(rows)], "highest": [self.highest]}
        return super()._changes(new, continued) | own

    def _apply(self, changes: dict[str, Tensor], moved: Callable[[Tensor], Tensor]) -> None:
        super()._apply(changes, moved)
        self.set_priorities(moved(changes["priority/0"]), changes["priority/1"].to(self.device))
        self.highest.copy_(changes["highest/0"])
        self._reprioritized.zero_()
