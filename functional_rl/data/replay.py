"""`Replay`: one ring of transitions per member, written and sampled in batched calls."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import random, tree
from functional_rl._transfers import to_device
from functional_rl.data.journal import NO_ROW, Files, Journal
from functional_rl.data.memory import check_fits
from functional_rl.errors import InputError, check_count
from functional_rl.types import Transition, present


class Replay:
    """The last `capacity` transitions of each member, on the device of `example`.

    `example` leads with [P, N], for N environments per member, and so does all that is added.
    With `n_step` above 1, a sampled row runs on for up to that many steps of its episode. With a
    `directory`, rows live in memory-mapped files there, which vanish with the replay.

    Sampling is a pure function of its keys and the stored rows, so it can be jitted.
    """

    _READ_WHEN_TRACED: tuple[str, ...] = (
        "storage",
        "sizes",
        "successor",
        "members",
        "capacity",
        "n_step",
        "device",
    )

    def __init__(
        self, example: Transition, capacity: int, *, n_step: int = 1, directory: str | Path | None = None
    ) -> None:
        check_count("n_step", n_step)
        if example.reward.ndim != 2:
            raise InputError(
                f"the example must lead with [members, environments], got {list(example.reward.shape)}"
            )
        if n_step > 1 and not present(example.truncated):
            raise InputError("n-step replay needs the truncated flag, to see where episodes end")
        self.members, self.num_envs = example.reward.shape
        check_count("the replay's capacity", capacity, 2 * self.num_envs)
        self.capacity, self.n_step = capacity, n_step
        self.device = example.reward.device if directory is None else torch.device("cpu")
        self._directory = None if directory is None else Path(directory).expanduser()
        if self._directory is not None:
            try:
                self._directory.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot keep a replay in {directory}: {error.strerror}") from error
        rows = self.members * capacity
        check_fits(
            f"a replay of {self.members} x {capacity:,} rows",
            rows * row_bytes(example, n_step),
            self._directory or self.device,
            "lower the replay size or the number of members, or keep it on disk",
        )
        # Member m owns the rows from m * capacity.
        self.storage = tree.map(lambda x: self._allocate((rows, *x.shape[2:]), _stored_dtype(x)), example)
        self._structure = optree.tree_structure(example)  # type: ignore[arg-type]
        self.added = np.zeros(self.members, np.int64)
        self.sizes = torch.zeros(self.members, dtype=torch.int64, device=self.device)
        self._first_rows = np.arange(self.members)[:, None] * capacity
        # For n-step sampling: the row that continues each row's episode, and each environment's latest row.
        self.successor = self._allocate((rows if n_step > 1 else 0,), torch.int64)
        self.open_rows = np.full((self.members, self.num_envs), NO_ROW)
        # Which of the member's environments each row came from, to untangle their episodes.
        self.origins = self._allocate((rows if self.num_envs > 1 else 0,), torch.int32)
        self._journal = Journal(self.members)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._directory is None or 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        with tempfile.TemporaryFile(dir=self._directory) as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=math.prod(shape) * dtype.itemsize)
        return torch.from_numpy(mapped).view(dtype).view(shape)

    def add(self, transitions: Transition, valid: NDArray[Any] | None = None) -> Tensor:
        """Store one step of every environment, except where `valid` is false. Return the rows written."""
        shape = (self.members, self.num_envs)
        mask = np.ones(shape, bool) if valid is None else np.asarray(valid, bool)
        if mask.shape != shape:
            raise InputError(f"valid must have shape {list(shape)}, got {list(mask.shape)}")
        columns = self._matched(transitions)
        places = (self.added[:, None] + mask.cumsum(1) - 1) % self.capacity + self._first_rows
        self.added += mask.sum(1)
        kept, continued = np.flatnonzero(mask), mask & (self.open_rows != NO_ROW)
        wanted = [
            places[mask],
            np.minimum(self.added, self.capacity),
            kept,
            (kept % self.num_envs).astype(np.int32),
        ]
        links = [self.open_rows[continued], places[continued]] if self.n_step > 1 else []
        rows, sizes, kept_rows, origins, *pairs = to_device(wanted + links, self.device)
        for store, values in columns:
            flat = values.detach().flatten(0, 1).to(self.device, store.dtype)
            store.index_copy_(0, rows, flat if len(kept) == mask.size else flat[kept_rows])
        if self.num_envs > 1:
            self.origins.index_copy_(0, rows, origins)
        if self.n_step > 1:
            self._link(rows, *pairs)
            self.open_rows = np.where(mask, places, NO_ROW)
        self.sizes.copy_(sizes)
        return rows

    def _matched(self, transitions: Transition) -> list[tuple[Tensor, Tensor]]:
        leaves: list[Tensor]
        leaves, structure = optree.tree_flatten(transitions)  # type: ignore[arg-type]
        if structure != self._structure:
            wanted_fields, fields = (list(tree.named_leaves(x)) for x in (self.storage, transitions))
            raise InputError(f"the replay stores the fields {wanted_fields}, but was given {fields}")
        columns = list(zip(tree.leaves(self.storage), leaves, strict=True))
        for index, (store, values) in enumerate(columns):
            if values.shape != (wanted := (self.members, self.num_envs, *store.shape[1:])):
                name = list(tree.named_leaves(self.storage))[index]
                raise InputError(f"{name} must have shape {list(wanted)}, got {list(values.shape)}")
            if values.is_floating_point() and store.dtype not in (torch.float32, torch.bool):
                name = list(tree.named_leaves(self.storage))[index]
                raise InputError(
                    f"{name} is stored as {store.dtype}, like the example, but is {values.dtype}"
                )
        return columns

    def _link(self, rows: Tensor, earlier: Tensor, later: Tensor) -> None:
        # The flags are read where they are stored, so that the host need not wait for a GPU.
        ended = torch.logical_or(self.storage.terminated[earlier], self.storage.truncated[earlier])
        self.successor.index_copy_(0, earlier, later.masked_fill(ended, NO_ROW))
        self.successor.index_fill_(0, rows, NO_ROW)

    def sample(self, keys: Tensor, shape: Sequence[int]) -> Transition:
        """Draw transitions that lead with [P, *shape], with replacement. `keys` is [P, 2]."""
        return self.gather(self.draw(keys, shape))

    def draw(self, keys: Tensor, shape: Sequence[int]) -> Tensor:
        """The rows that `sample` takes for these keys."""
        self._check_can_draw(keys)
        per_member = (self.members, *[1] * len(shape))
        first = torch.arange(self.members, device=self.device).view(per_member) * self.capacity
        return first + random.integers(keys.to(self.device), shape, 0, self.sizes.view(per_member))

    def _check_can_draw(self, keys: Tensor) -> None:
        if keys.shape != (self.members, 2):
            raise InputError(
                f"sampling takes one key per member, [{self.members}, 2], got {list(keys.shape)}"
            )
        if not self.added.all():
            raise InputError("the replay is empty; add transitions before sampling")

    def gather(self, rows: Tensor) -> Transition:
        """The transitions that start at `rows`."""
        if self.n_step == 1:
            return take_rows(self.storage, rows)
        last, steps, later_rewards = rows, torch.ones_like(rows), []
        for _ in range(self.n_step - 1):
            following = self.successor[last]
            exists = following != NO_ROW
            last, steps = torch.where(exists, following, last), steps + exists
            later_rewards.append(torch.where(exists, self.storage.reward[last], 0.0))
        start = take_rows(self.storage._replace(next_obs=()), rows)
        return start._replace(
            **{
                name: take_rows(getattr(self.storage, name), last)
                for name in ("terminated", "truncated", "next_obs")
            },
            later_rewards=torch.stack(later_rewards, -1),
            steps=steps,
        )

    def end_episodes(self, ended: NDArray[Any]) -> None:
        """Say that the next rows of these environments, [P, N], do not continue their last ones."""
        self.open_rows[ended] = NO_ROW

    def snapshot(self, files: Files) -> Any:
        """Save what has changed by `files.write(name, tensors)`. Return JSON with the references it gave."""
        return self._journal.save(self, files)

    def restore(self, files: Files, snapshot: Any) -> None:
        """Bring a new replay to a snapshot, by `files.read(reference)`. The capacity may have grown."""
        self._journal.restore(self, files, snapshot)

    def _changes(self, new: Tensor, continued: Tensor) -> dict[str, list[Tensor]]:
        """What a snapshot holds besides the `new` rows."""
        rows = torch.cat([new, continued]).unique()
        return {"successor": [rows, self.successor[rows]]} if self.n_step > 1 else {}

    def _apply(self, changes: dict[str, Tensor], moved: Callable[[Tensor], Tensor]) -> None:
        if self.n_step > 1:
            self.successor[moved(changes["successor/0"])] = moved(changes["successor/1"])


def row_bytes(example: Transition, n_step: int) -> int:
    """What a replay stores for one transition. `example` leads with [P, N]."""
    links = (n_step > 1) * torch.int64.itemsize + (example.reward.shape[1] > 1) * torch.int32.itemsize
    return links + sum(x[0, 0].numel() * _stored_dtype(x).itemsize for x in tree.leaves(example))


def take_rows(columns: tree.T, rows: Tensor) -> tree.T:
    """Index the leading axis of every leaf by a tensor of rows."""
    flat = rows.flatten()
    return tree.map(lambda x: x.index_select(0, flat).unflatten(0, rows.shape), columns)


def _stored_dtype(value: Tensor) -> torch.dtype:
    return torch.float32 if value.is_floating_point() else value.dtype
