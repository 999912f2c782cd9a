"""Tells apart runs that go by one name, and names them after their folders."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from functional_rl._base.errors import InputError
from functional_rl.experiments.reports.populations import Found
from functional_rl.run.behaviour import agree
from functional_rl.run.store.folder import Json

Key = TypeVar("Key")


class Recorded(NamedTuple):
    """How a part of a run behaved, or None. Only records of one `key` are compared.

    `view` is what the run itself did to an environment's observations, such as stacking frames.
    """

    run: Found
    key: Hashable
    record: Any
    view: Hashable = None


def variants(parts: Sequence[Recorded]) -> list[str | None]:
    """For each part, the name of the first folder that has its key and behaved as it did.

    It is None where all parts of that key are alike, and for one without a record.
    """
    kinds: dict[Hashable, list[dict[Hashable, Recorded]]] = collections.defaultdict(list)
    firsts: dict[int, Found] = {}
    recorded = (i for i, part in enumerate(parts) if part.record is not None)
    # By path, so that no name depends on the order of the arguments.
    for i in sorted(recorded, key=lambda i: parts[i].run.path):
        part, known = parts[i], kinds[parts[i].key]
        kind = next((x for x in known if all(_are_alike(part, other) for other in x.values())), {})
        if not kind:
            known.append(kind)
        kind.setdefault(part.view, part)
        firsts[i] = next(iter(kind.values())).run
    folders = {}
    for i, first in firsts.items():
        families = [next(iter(kind.values())).run.family for kind in kinds[parts[i].key]]
        if len(families) > 1:
            # A sweep's name is the same on all its tasks, where those of its populations are not.
            folders[i] = first.family if families.count(first.family) == 1 else first.path
    names = short_names({path: path for path in folders.values()})
    return [names[folders[i]] if i in folders else None for i in range(len(parts))]


def _are_alike(one: Recorded, other: Recorded) -> bool:
    try:
        if one.view != other.view:
            return agree(_unseen(one.record), _unseen(other.record))
        return one.record is other.record or agree(one.record, other.record)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the behaviour in {one.run.path} or {other.run.path} is damaged: {error!r}"
        ) from None


def _unseen(record: Json) -> Json:
    """An environment's record without what its observations bear on. Rewards and ends remain."""
    return {**record, "spaces": "", "outline": "", "observations": record.get("ends")}


def varies(keys: Sequence[Hashable], values: Sequence[Hashable]) -> list[bool]:
    """For each run, whether the runs of its key have several values. None is no value."""
    counts = collections.Counter(key for key, x in set(zip(keys, values, strict=True)) if x is not None)
    return [x is not None and counts[key] > 1 for key, x in zip(keys, values, strict=True)]


def short_names(paths: Mapping[Key, Path]) -> dict[Key, str]:
    """The last part of each path, or as much more as tells them apart."""
    names = {key: path.resolve().name for key, path in paths.items()}
    for form in ("{path}", "{path} #{key}"):
        counts = collections.Counter(names.values())
        names = {
            key: name if counts[name] == 1 else form.format(path=paths[key], key=key)
            for key, name in names.items()
        }
    return names
