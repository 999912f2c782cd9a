"""What the three training loops have in common."""

from typing import Any, Protocol

from functional_rl.run.checkpoints import Checkpoints
from functional_rl.tree import Tree

# Each use of a member's key has its own stream.
ACTING_STREAM, SAMPLING_STREAM, EVOLUTION_STREAM = 1, 2, 3

Episodes = list[list[tuple[float, int]]]


class Loop(Protocol):
    """`advance` adds `stride` to `step`, and replaces `state` whenever it learns."""

    state: Tree
    stride: int

    @property
    def step(self) -> int: ...

    @property
    def episodes(self) -> Episodes | None:
        """Each member's training episodes since they were last logged."""

    def advance(self) -> None: ...

    def blank(self) -> Tree:
        """Tensors like those of `snapshot`."""

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        """Tensors and JSON values to go on from, apart from `state`. Bulky data goes to `store` as parts."""

    def restore(self, store: Checkpoints, tensors: Tree, values: dict[str, Any]) -> int:
        """The inverse of `snapshot`, on a new loop. Return how many episodes could not be restored."""
