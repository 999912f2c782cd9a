"""Tells apart runs that go by one name, and names them after their folders."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from functional_rl.run.behaviour import agree


def variants(keys: Sequence[Hashable], records: Sequence[Any], paths: Sequence[Path]) -> list[str | None]:
    """For each run, the name of the first folder that has its key and behaved as it did.

    It is None where all runs of that key are alike, and for a run without a record, which pools as before.
    """
    firsts: dict[Hashable, list[int]] = collections.defaultdict(list)
    like: dict[int, int] = {}
    recorded = (run for run, record in enumerate(records) if record is not None)
    # By path, so that no name depends on the order of the arguments.
    for run in sorted(recorded, key=paths.__getitem__):
        known = firsts[keys[run]]
        like[run] = next((first for first in known if agree(records[first], records[run])), run)
        if like[run] == run:
            known.append(run)
    names = short_names({paths[first]: paths[first] for known in firsts.values() if len(known) > 1 for first in known})
    return [
        names[paths[like[run]]] if run in like and len(firsts[key]) > 1 else None
        for run, key in enumerate(keys)
    ]


def varies(keys: Sequence[Hashable], values: Sequence[Hashable]) -> list[bool]:
    """For each run, whether the runs of its key have several values. None is no value."""
    counts = collections.Counter(key for key, x in set(zip(keys, values, strict=True)) if x is not None)
    return [x is not None and counts[key] > 1 for key, x in zip(keys, values, strict=True)]


def short_names(paths: Mapping[Any, Path]) -> dict[Any, str]:
    """The last part of each path, or as much more as tells them apart."""
    names = {key: path.resolve().name for key, path in paths.items()}
    for form in ("{path}", "{path} #{key}"):
        counts = collections.Counter(names.values())
        names = {
            key: name if counts[name] == 1 else form.format(path=paths[key], key=key)
            for key, name in names.items()
        }
    return names
