"""`Journal`: saves a replay as what has changed since the last checkpoint."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import tree
from functional_rl.data import PrioritizedReplay, Replay
from functional_rl.data.replay import NO_ROW, take_rows
from functional_rl.run.checkpoints import Checkpoints

_LARGEST_PART_BYTES = 1 << 27


class Journal:
    """Each entry holds the rows added in one interval, and the links and priorities that changed in it.

    An entry only describes rows that were added by its end, so it is dropped once the ring has
    overwritten them all.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._entries: list[dict[str, Any]] = []
        self._columns = tree.named_leaves({"rows": replay.storage})
        if len(replay.origins):
            self._columns["origins"] = replay.origins
        tracked = replay.members * replay.capacity * isinstance(replay, PrioritizedReplay)
        self.reprioritized = torch.zeros(tracked, dtype=torch.bool, device=replay.device)
        self._mark_saved()

    def _mark_saved(self) -> None:
        self._added, self._open_rows = self._replay.added.copy(), self._replay.open_rows.copy()
        self.reprioritized.zero_()

    def save(self, store: Checkpoints) -> dict[str, Any]:
        replay = self._replay
        spans = enumerate(
            zip(np.maximum(self._added, replay.added - replay.capacity), replay.added, strict=True)
        )
        new = self._tensor(
            np.concatenate([m * replay.capacity + np.arange(*s) % replay.capacity for m, s in spans])
        )
        row_bytes = sum(column[0].nbytes for column in self._columns.values())
        parts = [
            store.write("replay", [rows, *take_rows(list(self._columns.values()), rows)])
            for rows in new.split(max(1, _LARGEST_PART_BYTES // row_bytes))
        ]
        changes = {}
        if replay.n_step > 1:
            rows = torch.cat([new, self._tensor(self._open_rows[self._open_rows != NO_ROW])]).unique()
            changes["successor"] = [rows, replay.successor[rows]]
        if isinstance(replay, PrioritizedReplay):
            rows = self.reprioritized.index_fill_(0, new, True).nonzero()[:, 0]
            changes |= {"priority": [rows, replay.priorities(rows)], "highest": [replay.highest]}
        self._entries = [e for e in self._entries if (replay.added - replay.capacity < e["added"]).any()]
        self._entries.append(
            {
                "added": replay.added.tolist(),
                "capacity": replay.capacity,
                "open_rows": replay.open_rows.tolist(),
                "parts": parts,
                "changes": store.write("changes", changes) if changes else None,
            }
        )
        self._mark_saved()
        return {"columns": list(self._columns), "entries": self._entries}

    def restore(self, store: Checkpoints, saved: dict[str, Any]) -> None:
        replay = self._replay
        self._entries = list(saved["entries"])
        for entry in self._entries:
            for part in map(store.read, entry["parts"]):
                rows = self._moved(part["0"], entry)
                for index, name in enumerate(saved["columns"], 1):
                    self._columns[name][rows] = part[str(index)].to(replay.device)
            changes = store.read(entry["changes"]) if entry["changes"] else {}
            if replay.n_step > 1:
                rows, following = (self._moved(changes[f"successor/{i}"], entry) for i in range(2))
                replay.successor[rows] = following
            if isinstance(replay, PrioritizedReplay):
                replay.set_priorities(
                    self._moved(changes["priority/0"], entry), self._tensor(changes["priority/1"])
                )
                replay.highest.copy_(changes["highest/0"])
        replay.open_rows = self._moved(entry["open_rows"], entry).cpu().numpy()
        replay.added[:] = entry["added"]
        replay.sizes.copy_(self._tensor(np.minimum(replay.added, replay.capacity)))
        self._mark_saved()

    def _moved(self, rows: Any, entry: dict[str, Any]) -> Tensor:
        """Extending a run enlarges a ring that has not wrapped yet, which moves each member's first row."""
        rows, old = self._tensor(rows), entry["capacity"]
        return torch.where(rows == NO_ROW, NO_ROW, rows // old * self._replay.capacity + rows % old)

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._replay.device)
