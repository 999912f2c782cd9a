"""`Journal`: saves a replay as what has changed since the last checkpoint."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from functional_rl import tree
from functional_rl.core.batches import present
from functional_rl.data.replay import ring
from functional_rl.data.replay.ring import NO_ROW
from functional_rl.tree import Tree

if TYPE_CHECKING:
    from functional_rl.data.replay.uniform import Replay

LARGEST_PART_BYTES = 1 << 27


class Files(Protocol):
    """A checkpoint's files. `write` returns JSON, and the file lasts as long as a snapshot includes that."""

    def write(self, kind: str, tensors: Tree) -> Any: ...

    def read(self, reference: Any) -> dict[str, Tensor]: ...


class Journal:
    """Each entry holds the rows added in one interval, and what else changed in it.

    An entry only describes rows that were added by its end, so it is dropped once the ring has
    overwritten them all.
    """

    def __init__(self, members: int) -> None:
        self._entries: list[dict[str, Any]] = []
        self._added, self._open_rows = np.zeros(members, np.int64), np.zeros(0, np.int64)

    def save(self, replay: "Replay", files: Files) -> dict[str, Any]:
        spans = zip(np.maximum(self._added, replay.added - replay.capacity), replay.added, strict=True)
        places = [m * replay.capacity + np.arange(*span) % replay.capacity for m, span in enumerate(spans)]
        new, reopened = (
            torch.as_tensor(x, device=replay.device) for x in (np.concatenate(places), self._open_rows)
        )
        columns = _columns(replay)
        size = max(1, LARGEST_PART_BYTES // sum(x[0].nbytes for x in columns.values()))
        parts = [
            files.write("replay", [rows, *(x[rows] for x in columns.values())]) for rows in new.split(size)
        ]
        changes = replay._changes(new, reopened)
        self._entries = [e for e in self._entries if (replay.added - replay.capacity < e["added"]).any()]
        entry = {
            "added": replay.added.tolist(),
            "capacity": replay.capacity,
            "open_rows": _open_rows(replay).tolist(),
        }
        self._entries.append(
            {**entry, "parts": parts, "changes": files.write("changes", changes) if changes else None}
        )
        self._mark_saved(replay)
        return {"columns": list(columns), "entries": self._entries}

    def restore(self, replay: "Replay", files: Files, saved: dict[str, Any]) -> None:
        def moved(stored: Any) -> Tensor:
            """Extending a run may enlarge its ring, which moves each member's first row."""
            rows, old = torch.as_tensor(stored, device=replay.device), entry["capacity"]
            return torch.where(rows == NO_ROW, NO_ROW, rows // old * replay.capacity + rows % old)

        self._entries, columns = list(saved["entries"]), _columns(replay)
        for entry in self._entries:
            for part in map(files.read, entry["parts"]):
                for index, name in enumerate(_in_stored_order(saved["columns"], part), 1):
                    columns[name][moved(part["0"])] = part[str(index)].to(replay.device)
            replay._apply(files.read(entry["changes"]) if entry["changes"] else {}, moved)
        if present(latest := replay._rest.latest):
            rows = moved(entry["open_rows"])
            latest.copy_(torch.where(rows == NO_ROW, NO_ROW, rows % replay.capacity))
        replay.added[:] = entry["added"]
        replay._rest.added.copy_(torch.from_numpy(replay.added))
        replay.sizes.copy_(torch.from_numpy(np.minimum(replay.added, replay.capacity)))
        self._mark_saved(replay)

    def _mark_saved(self, replay: "Replay") -> None:
        rows = _open_rows(replay)
        self._added, self._open_rows = replay.added.copy(), rows[rows != NO_ROW]


def _in_stored_order(names: list[str], part: dict[str, Tensor]) -> list[str]:
    """Format 1 wrote the origins last, and its parts stay beside later ones after a resume."""
    others = [name for name in names if name != "origins"]
    if len(others) == len(names):
        return names
    is_first = (part["1"].dtype, part["1"].ndim) == (torch.int32, 1)
    return ["origins", *others] if is_first else [*others, "origins"]


def _open_rows(replay: "Replay") -> Any:
    """Each environment's latest row, which its next may continue."""
    if not present(latest := replay._rest.latest):
        return np.full((replay.members, replay.num_envs), NO_ROW)
    return (
        torch.where(latest == NO_ROW, NO_ROW, ring.members_of(latest) * replay.capacity + latest)
        .cpu()
        .numpy()
    )


def _columns(replay: "Replay") -> dict[str, Tensor]:
    origins = tree.map(Tensor.flatten, replay._rest.origins)
    return tree.named_leaves({"rows": replay.storage, "origins": origins})
