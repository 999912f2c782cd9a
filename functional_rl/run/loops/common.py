"""What the training loops have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from functional_rl.envs import Collector
from functional_rl.run.options import RunOptions
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.tree import Tree
from functional_rl.types import Agent

# Each use of a member's key has its own stream.
ACTING_STREAM, SAMPLING_STREAM, EVOLUTION_STREAM = 1, 2, 3


class Start(NamedTuple):
    """`source` is a `Collector`, or a data set. `first_steps` is the run's length before any extension."""

    many: Agent
    state: Tree
    keys: Tensor
    source: Any
    options: RunOptions
    first_steps: int
    is_new: bool = True


class Loop(Protocol):
    """`advance` adds `stride` to `step`, and replaces `state` whenever it learns."""

    state: Tree
    stride: int
    step: int
    collector: Collector | None

    def advance(self) -> None: ...

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        """Tensors and JSON values to go on from, apart from `state`. Bulky data goes to `store` as parts."""

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        """The inverse, where `fill(like)` gives the tensors. Return how many episodes were lost."""
