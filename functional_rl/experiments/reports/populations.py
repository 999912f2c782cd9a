"""Finds the run folders inside the folders that a user names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from functional_rl._base.errors import InputError
from functional_rl.run.members import counted
from functional_rl.run.store import folder
from functional_rl.run.store.folder import Json


class Found(NamedTuple):
    """A run's folder, the position of the argument that led to it, and the folder that may lend it a name.

    `static` is its place in a sweep's grid, which is all that tells apart agents made by a function.
    """

    path: Path
    argument: int
    family: Path
    static: Json


class Listed(NamedTuple):
    members: list[int]
    static: Json


def populations(top: Path) -> dict[str, Listed]:
    """Each population of a sweep, present or not, by its sub-folder."""
    content = folder.read_json(top / folder.SWEEP)
    try:
        return {
            Path(each["folder"]).name: Listed(
                [int(member["number"]) for member in each["members"]], dict(each["static"])
            )
            for each in content["populations"]
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{top / folder.SWEEP} is damaged: {error!r}") from None


def find_runs(tops: Sequence[Path], notes: list[str]) -> list[Found]:
    """Each run once. Folders with the same sweep.json are shards of one sweep."""
    found: dict[Path, Found] = {}
    sweeps: dict[str, list[Path]] = {}
    for argument, top in enumerate(tops):
        if not top.is_dir():
            raise InputError(f"{top} is not a folder")
        paths: dict[Path, Json] = {top: {}}
        family = top
        if (top / folder.SWEEP).exists():
            shards = sweeps.setdefault(json.dumps(folder.read_json(top / folder.SWEEP), sort_keys=True), [])
            shards.append(top)
            paths = {top / name: x.static for name, x in populations(top).items() if _started(top / name)}
            family = shards[0]
        for path, static in paths.items():
            found.setdefault(path.resolve(), Found(path, argument, family, static))
    for shards in sweeps.values():
        for name, (members, _) in populations(shards[0]).items():
            if not any(_started(top / name) for top in shards):
                notes.append(f"{shards[0] / name} is missing, with {counted('member', members)}.")
    return list(found.values())


def _started(path: Path) -> bool:
    return (path / folder.DESCRIPTION).exists()
