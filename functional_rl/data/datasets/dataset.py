"""`Dataset`: fixed transitions, held once and sampled by every member."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl._base.memory import check_fits
from functional_rl.core.batches import Transition
from functional_rl.data.datasets import files, notes
from functional_rl.data.datasets.keys import NOTES
from functional_rl.data.replay.ring import take_rows


class Dataset:
    """Transitions for offline learning, from `load_dataset` or `dataset_from_replay`.

    `transitions` leads with [rows], in the order of its episodes; the last row of each is
    `terminated` or `truncated`. `episode_returns` sums all of each episode's rewards.
    `reference_scores` are the returns that normalise to 0 and 100, if known.
    """

    _READ_WHEN_TRACED = ("transitions",)

    def __init__(
        self,
        transitions: Transition,
        observation_space: Space[object],
        action_space: Space[object],
        episode_returns: NDArray[np.float64],
        reference_scores: tuple[float, float] | None = None,
    ) -> None:
        self.transitions = transitions
        self.observation_space, self.action_space = observation_space, action_space
        self.episode_returns, self.reference_scores = episode_returns, reference_scores

    def __len__(self) -> int:
        return len(self.transitions.reward)

    def to(self, device: torch.device | str) -> "Dataset":
        """The same data set on `device`, if it fits there."""
        device = torch.empty(0, device=device).device
        if device == self.transitions.reward.device:
            return self
        size = sum(leaf.nbytes for leaf in tree.leaves(self.transitions))
        check_fits(f"a data set of {len(self):,} rows", size, device, "use a part of it, or another device")
        moved = tree.map(lambda leaf: leaf.to(device), self.transitions)
        return Dataset(
            moved, self.observation_space, self.action_space, self.episode_returns, self.reference_scores
        )

    def sample(self, keys: Tensor, shape: Sequence[int]) -> Transition:
        """Draw transitions that lead with [P, *shape], with replacement. `keys` is [P, 2].

        It is a pure function of the keys, so it can be jitted.
        """
        if keys.ndim != 2:
            raise InputError(f"sampling takes one key per member, [P, 2], got {list(keys.shape)}")
        rows = random.integers(keys.to(self.transitions.reward.device), shape, 0, len(self))
        return take_rows(self.transitions, rows)

    def save(self, path: str | Path) -> None:
        """Write a new .npz, .h5 or .hdf5 file in the D4RL layout, which loads back the same."""
        rows: Any = tree.map(lambda leaf: leaf.numpy(force=True), self.transitions)
        known = notes.Notes(
            self.observation_space,
            self.action_space,
            self.episode_returns.tolist(),
            self.reference_scores,
            notes.checksum(rows.reward, rows.terminated, rows.truncated),
        )
        columns = {
            "observations": rows.obs,
            "actions": rows.action,
            "rewards": rows.reward,
            "next_observations": rows.next_obs,
            "terminals": rows.terminated,
            "timeouts": rows.truncated,
            NOTES: notes.encode(known),
        }
        files.write_file(Path(path).expanduser(), columns)


def reward_scale(dataset: Dataset) -> float:
    """The factor that makes the episodes' returns span 1000 (Kostrikov et al., 2022)."""
    spread = float(dataset.episode_returns.max() - dataset.episode_returns.min())
    if spread == 0:
        raise InputError("normalize_rewards needs episodes whose returns differ")
    return 1000.0 / spread
