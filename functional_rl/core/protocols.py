"""`Simulator` and `Storage`: all that the training loop knows of environments and of data.

Tensors lead with the members. A method that is compiled is pure, and works on any slice of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from functional_rl.core.batches import Transition
from functional_rl.core.pure_replay import PureReplay
from functional_rl.tree import Tree

# An empty tree, to both torch and optree.
Absent = tuple[()]
# What a checkpoint keeps as JSON.
Saved = dict[str, Any]


class Choice(NamedTuple):
    """One step's actions, [P, N], with what they were chosen for, and the exploration's next `memory`.

    `stuck` is true where an action mask allowed nothing.
    """

    obs: Tree
    action: Tensor
    extras: Tree
    memory: Tree
    stuck: Tensor | Absent = ()


class Simulated(NamedTuple):
    """What a step did. `next_obs` ends the step, even where the environment was reset after it.

    `valid` is false on the filler steps of environments that reset on the next step. `lost` is true at a time
    limit whose last observation is unknown. Each is absent for a simulator that never has such a step.
    `signals` has the simulator's, in their order, along a last axis.
    """

    next_obs: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    signals: Tensor | Absent = ()
    valid: Tensor | Absent = ()
    lost: Tensor | Absent = ()


class Recorded(NamedTuple):
    """One step of every environment, [P, N]. Only rows that are `kept` may be learned from; absent, all are.

    A `lost` row counts for its episode's return, but is not kept.
    """

    transition: Transition
    kept: Tensor | Absent = ()
    lost: Tensor | Absent = ()


class Files(Protocol):
    """A checkpoint's files. `write` returns JSON, and the file lasts as long as a snapshot includes that."""

    def write(self, kind: str, tensors: Tree) -> dict[str, str]: ...

    def read(self, reference: dict[str, str]) -> dict[str, Tensor]: ...


class Simulator(Protocol):
    """A population's environments, whose tensors are its `world`."""

    @property
    def in_python(self) -> Mapping[str, str]:
        """The stages that cannot be compiled, each with the reason."""

    @property
    def signals(self) -> tuple[str, ...]:
        """The names of the numbers that each step gives besides its reward."""

    @property
    def buffers(self) -> tuple[Tensor, Simulated] | None:
        """In Python, `step` reads these actions, and overwrites this outcome and the world."""

    def reset(self, keys: Tensor) -> Tree:
        """The first world."""

    def shown(self, world: Tree) -> tuple[Tree, Tensor]:
        """The observations, and which of them open an episode."""

    def step(self, world: Tree, choice: Choice, steps: Tensor) -> tuple[Tree, Simulated]:
        """Take the actions. `steps`, [P], counts the earlier calls."""

    def check(self, world: Tree, numbers: Sequence[int]) -> None:
        """Raise for a fault that compiled steps have noted. `numbers` are the members'."""

    def take_infos(self, episodes: NDArray[np.float64]) -> Mapping[str, Sequence[str]]:
        """Columns for the log, about the `episodes`, [P], that have ended since the last call."""

    def snapshot(self, world: Tree) -> tuple[Tree, Saved]:
        """The world's own tensors that a checkpoint must hold, and JSON values."""

    def restore(self, saved: Saved, steps: int) -> NDArray[np.bool_]:
        """Go on from the values of a snapshot. Return which episodes, [P, N], had to start anew."""


class Storage(Protocol):
    """What a population learns from, whose tensors are its `data`."""

    @property
    def in_python(self) -> Mapping[str, str]:
        """The stages that cannot be compiled, each with the reason. With "store", it keeps its own data."""

    @property
    def is_prioritized(self) -> bool:
        """Whether it takes the TD errors of what it has drawn."""

    def add(self, data: Tree, step: Recorded, steps: Tensor) -> Tree:
        """Store a step. `steps`, [P], counts this one too."""

    def sample(self, data: Tree, keys: Tensor, calls: Tensor, progress: Tensor) -> tuple[Tree, Tree]:
        """A batch and its rows. `calls` counts the earlier ones, and `progress` goes from 0 to 1."""

    def update_priorities(self, data: Tree, rows: Tree, errors: Tensor) -> Tree: ...

    def whole(self, data: Tree, steps: Tensor) -> PureReplay:
        """All of each member's rows, for a periodic stage."""

    def snapshot(self, files: Files) -> object:
        """Write what has changed, and return JSON. None means that a checkpoint must hold `data` itself."""

    def restore(self, files: Files, saved: object) -> None: ...

    def end_episodes(self, data: Tree, ended: NDArray[np.bool_], steps: int) -> None:
        """Note, in place, that the next rows of these environments do not continue their last ones."""
