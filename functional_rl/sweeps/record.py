"""A sweep's folder: sweep.json, the shards that were started there, and the merged eval.csv."""

import contextlib
import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from functional_rl import checkpoint
from functional_rl.errors import InputError
from functional_rl.run.store import folder
from functional_rl.run.store.checkpoints import digest
from functional_rl.sweeps.layout import Group, Population, Shard, varied_settings
from functional_rl.sweeps.request import Request, label

_SHARDS = "shards"
_LOCK_SECONDS = 120


def turn(out: Path) -> contextlib.AbstractContextManager[None]:
    """Make the folder, and wait until no other shard is writing its shared files."""
    return folder.locked(out, wait_seconds=_LOCK_SECONDS)


def read(out: Path) -> dict[str, Any] | None:
    """The content of sweep.json, or None in a folder that a sweep may start in."""
    if not (path := out / folder.SWEEP).exists():
        try:
            folder.check_unused(out)
            return None
        except InputError:
            # Another shard may have written it just now.
            if not path.exists():
                raise
    stored = folder.read_json(path)
    if stored.pop("checksum", None) != digest(stored):
        raise InputError(f"{path} is damaged or was edited: it does not match its checksum")
    return stored


def write(out: Path, content: dict[str, Any]) -> None:
    folder.write_json(out / folder.SWEEP, {**content, "checksum": digest(content)})


def describe(
    request: Request, groups: Sequence[Group], parts: list[int], populations: Sequence[Population]
) -> dict[str, Any]:
    """The content of a new sweep.json. Shards with the same `identity` belong together."""
    definitions = [group.definition for group in groups]
    return {
        "format": folder.FORMAT,
        "identity": digest([definitions, parts]),
        # The first length, and each that the sweep was extended to.
        "steps": [int(request.shared.options["steps"])],
        "request": request.stored(),
        "parts": parts,
        "definitions": definitions,
        "populations": [
            {"folder": p.folder, "static": p.static, "members": [m._asdict() for m in p.members]}
            for p in populations
        ],
    }


def check_same(out: Path, stored: dict[str, Any], groups: Sequence[Group]) -> None:
    """Refuse to mix two sweeps, and name a difference."""
    refusal = f"{out} holds a different sweep: {{}}. Choose another output folder"
    if (count := len(stored["definitions"])) != len(groups):
        raise InputError(refusal.format(f"its static settings make {count} combinations, not {len(groups)}"))
    for old, group in zip(stored["definitions"], groups, strict=True):
        for name in {**old, **group.definition}:
            if (was := old.get(name)) != (now := group.definition.get(name)):
                raise InputError(refusal.format(f"its {name} is {was!r}, not {now!r}"))


def extended(out: Path, stored: dict[str, Any], steps: int) -> dict[str, Any]:
    """The stored sweep, made `steps` long."""
    if steps == (planned := stored["steps"][-1]):
        return stored
    if steps < planned:
        raise InputError(f"{out} holds this sweep with {planned} steps; steps can be raised, not lowered")
    if any(definition["anneal_lr"] for definition in stored["definitions"]):
        raise InputError(f"{out} anneals its rate to 0 at step {planned}, so it cannot be extended")
    if not all(definition["checkpoint_every"] for definition in stored["definitions"]):
        raise InputError(f"{out} was trained with checkpoint_every 0, so it cannot be extended")
    return {**stored, "steps": [*stored["steps"], int(steps)]}


def note_shard(out: Path, shard: Shard) -> None:
    # A file each, so that copying shards' folders into one also merges the notes.
    (out / _SHARDS).mkdir(exist_ok=True)
    (out / _SHARDS / f"{shard.number}-of-{shard.total}").touch()


def started_shards(out: Path) -> list[Shard]:
    return [Shard.parse(p.name.replace("-of-", "/")) for p in sorted(out.glob(f"{_SHARDS}/[0-9]*-of-*[0-9]"))]


def merge_evaluations(out: Path, populations: Sequence[Population]) -> bool:
    """Write one eval.csv, with a column for each setting that varies. False if nothing was evaluated."""
    numeric = list(varied_settings(populations))
    rows: list[dict[str, Any]] = []
    for population in populations:
        if not (path := out / population.folder / folder.EVALUATIONS).exists():
            continue
        settings = {str(member.number): member.settings for member in population.members}
        static = {name: label(x) for name, x in population.static.items()}
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if (own := settings.get(row.get("member", ""))) is None or not (
                    row.get("step") or ""
                ).isdecimal():
                    raise InputError(f"{path} was changed: it has a row that this population did not write")
                # A row's own value comes first: population-based training changes it.
                rows.append(row | {name: row.get(name, own.get(name)) for name in numeric} | static)
    if not rows:
        return False
    rows.sort(key=lambda row: (int(row["step"]), int(row["member"])))
    own_columns = dict.fromkeys(name for row in rows for name in row)
    last = [*numeric, *populations[0].static]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*(n for n in own_columns if n not in last), *last], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    checkpoint.write_atomically(out / folder.EVALUATIONS, text.getvalue().encode())
    return True
