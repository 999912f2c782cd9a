"""`Journal`: saves a ring as what has changed since the last checkpoint."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from functional_rl import _migrate, tree
from functional_rl.core.batches import present
from functional_rl.core.protocols import Files, Saved
from functional_rl.data.replay.ring import NO_ROW, Ring, located, members_of, overwriting, set_priorities

LARGEST_PART_BYTES = 1 << 27
# Gives a stored row's number in the ring that is being restored.
Moved = Callable[[Tensor], Tensor]


class Journal:
    """Each entry holds the rows added in one interval, and what else changed in it.

    An entry only describes rows that were added by its end, so it is dropped once the ring has
    overwritten them all.
    """

    def __init__(self, members: int) -> None:
        self._entries: list[Saved] = []
        self._added, self._open_rows = np.zeros(members, np.int64), torch.zeros(0, dtype=torch.int64)

    def save(self, ring: Ring, files: Files) -> Saved:
        added, capacity, columns = ring.added.numpy(force=True), ring.capacity, _columns(ring)
        spans = zip(np.maximum(self._added, added - capacity), added, strict=True)
        places = [member * capacity + np.arange(*span) % capacity for member, span in enumerate(spans)]
        new = torch.as_tensor(np.concatenate(places), device=ring.added.device)
        size = max(1, LARGEST_PART_BYTES // sum(x[0].nbytes for x in columns.values()))
        parts = [
            files.write("replay", [rows, *(x[rows] for x in columns.values())]) for rows in new.split(size)
        ]
        changes = _changes(ring, torch.cat([new, self._open_rows.to(new.device)]))
        self._entries = [entry for entry in self._entries if (added - capacity < entry["added"]).any()]
        entry = {"added": added.tolist(), "capacity": capacity, "open_rows": _open_rows(ring).tolist()}
        self._entries.append(
            {**entry, "parts": parts, "changes": files.write("changes", changes) if changes else None}
        )
        self._mark_saved(ring)
        return {"columns": list(columns), "entries": self._entries}

    def restore(self, ring: Ring, files: Files, saved: Saved) -> None:
        """Overwrite a new ring."""

        def moved(stored: Tensor) -> Tensor:
            """Extending a run may enlarge its ring, which moves each member's first row."""
            rows, old = stored.to(device), entry["capacity"]
            return torch.where(rows == NO_ROW, NO_ROW, rows // old * ring.capacity + rows % old)

        self._entries, columns, device = list(saved["entries"]), _columns(ring), ring.added.device
        for entry in self._entries:
            for part in map(files.read, entry["parts"]):
                for index, name in enumerate(_migrate.replay_columns(saved["columns"], part), 1):
                    columns[name][moved(part["0"])] = part[str(index)].to(device)
            _apply(ring, files.read(entry["changes"]) if entry["changes"] else {}, moved)
        if present(ring.latest):
            rows = moved(torch.tensor(entry["open_rows"]))
            ring.latest.copy_(torch.where(rows == NO_ROW, NO_ROW, rows % ring.capacity))
        ring.added.copy_(torch.tensor(entry["added"]))
        ring.sizes.copy_(ring.added.clamp(max=ring.capacity))
        self._mark_saved(ring)

    def _mark_saved(self, ring: Ring) -> None:
        rows = _open_rows(ring)
        self._added, self._open_rows = ring.added.numpy(force=True).copy(), rows[rows != NO_ROW]
        if present(ring.priorities):
            ring.priorities.changed.zero_()


def _changes(ring: Ring, relinked: Tensor) -> dict[str, list[Tensor]]:
    """What an entry holds besides its new rows."""
    changes = {}
    if present(ring.gaps):
        rows = relinked.unique()
        gaps = ring.gaps.view(-1)[rows]
        changes["successor"] = [rows, torch.where(gaps == 0, NO_ROW, rows + gaps)]
    if present(ring.priorities):
        rows = ring.priorities.changed.view(-1).nonzero()[:, 0]
        changes["priority"] = [rows, ring.priorities.levels[0][located(ring, rows)]]
        changes["highest"] = [ring.priorities.highest]
    return changes


def _apply(ring: Ring, changes: dict[str, Tensor], moved: Moved) -> None:
    if present(ring.gaps):
        rows, later = moved(changes["successor/0"]), moved(changes["successor/1"])
        ring.gaps.view(-1)[rows] = torch.where(later == NO_ROW, 0, later - rows)
    if present(ring.priorities):
        rows = moved(changes["priority/0"])
        with overwriting():
            set_priorities(ring, located(ring, rows), changes["priority/1"].to(rows.device))
        ring.priorities.highest.copy_(changes["highest/0"])


def _open_rows(ring: Ring) -> Tensor:
    """Each environment's latest row, which its next may continue."""
    if not present(ring.latest):
        return torch.zeros(0, dtype=torch.int64)
    return torch.where(ring.latest == NO_ROW, NO_ROW, members_of(ring.latest) * ring.capacity + ring.latest)


def _columns(ring: Ring) -> dict[str, Tensor]:
    columns = tree.map(lambda x: x.flatten(0, 1), {"rows": ring.rows, "origins": ring.origins})
    return tree.named_leaves(columns)
