"""What a run needs of a replay. `Replay` documents each member."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl.core.batches import Transition
from functional_rl.core.protocols import Files

T = TypeVar("T")
_MEMBERS = ("device", "add", "draw", "gather", "end_episodes", "snapshot", "restore")


class AnyReplay(Protocol):
    """One with `update_priorities` is told each batch's TD errors, and one with `anneal` the progress.

    One whose `compiles` is false is sampled eagerly.
    """

    device: torch.device

    def add(self, transitions: Transition, valid: NDArray[np.bool_], /) -> object: ...

    def draw(self, keys: Tensor, shape: Sequence[int], /) -> Tensor: ...

    def gather(self, rows: Tensor, /) -> Transition: ...

    def end_episodes(self, ended: NDArray[np.bool_], /) -> None: ...

    def snapshot(self, files: Files, /) -> object: ...

    def restore(self, files: Files, snapshot: object, /) -> None: ...


def checked_replay(replay: T) -> T:
    missing = [name for name in _MEMBERS if not hasattr(replay, name)]
    if missing:
        raise InputError(
            f"the replay, a {type(replay).__name__}, lacks {', '.join(missing)}; see frl.data.Replay"
        )
    return replay
