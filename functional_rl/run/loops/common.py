"""What the training loops have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from functional_rl.core.agent import Agent
from functional_rl.envs.host.buffers import Array
from functional_rl.run.plan import Plan
from functional_rl.run.signals import Interruptions
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.tree import Tree


class Start(NamedTuple):
    """`envs` are the `Environments`, unless the run has a pure one or a data set.

    `first_steps` is the run's length before any extension, and `format` that of its folder.
    """

    plan: Plan
    many: Agent
    state: Tree
    keys: Tensor
    envs: Any
    first_steps: int
    is_new: bool
    format: int
    signals: Interruptions


class Episodes(NamedTuple):
    """`finished`, [P, 3], has the number, total return and total length of some training episodes.

    `spoiled`, is as in a `Tally`.
    """

    finished: Array
    spoiled: Array
    infos: dict[str, list[Any]]


class Loop(Protocol):
    """`state` may be overwritten by the next step. It can be replaced, and then takes effect at once."""

    state: Tree
    stride: int
    step: int

    def advance(self, stop: int) -> None:
        """Add `stride` to `step`, once or more but not beyond `stop`, and make the updates that come due."""

    def refresh(self) -> None:
        """Look again at the Python values that the agent closes over. The very next action obeys them."""

    def take_episodes(self) -> Episodes | None:
        """Those since the last call."""

    def latest_rewards(self, steps: int) -> Tensor:
        """With a replay, rewards among which are the least and the greatest of the last `steps`."""

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        """Tensors and JSON values to go on from, apart from `state`. Bulky data goes to `store` as parts."""

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        """The inverse, where `fill(like)` gives the tensors. Return how many episodes were lost."""
