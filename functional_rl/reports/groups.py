"""Sorts samples by label and task, and lines each group up as one array."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from functional_rl.envs.buffers import Array
from functional_rl.errors import InputError
from functional_rl.reports.samples import Sample
from functional_rl.run.members import counted
from functional_rl.run.options import OPTIONS


class Runs(NamedTuple):
    """The runs of one label on one task, by seed. `values` is [runs, steps], and `diverged` is [runs]."""

    steps: list[int]
    values: Array
    diverged: Array


def grouped(samples: Sequence[Sample], notes: list[str]) -> dict[str, dict[str, list[Sample]]]:
    """Samples by label, then task, with each seed once."""
    groups: dict[str, dict[str, list[Sample]]] = {}
    for label, sample in zip(_labels(samples), samples, strict=True):
        groups.setdefault(label, {}).setdefault(sample.task, []).append(sample)
    return {
        label: {task: _distinct(label, own, notes) for task, own in sorted(by_task.items())}
        for label, by_task in sorted(groups.items(), key=lambda item: _natural(item[0]))
    }


def _natural(label: str) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", label)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _labels(samples: Sequence[Sample]) -> list[str]:
    """What differs among the runs of one algorithm; two algorithms differ in nearly every default."""
    values: dict[str, dict[str, set[str | None]]] = {}
    for sample in samples:
        values.setdefault(sample.algorithm, {}).update({name: set() for name in sample.configuration})
    for sample in samples:
        for name, seen in values[sample.algorithm].items():
            # Where the switch for an option is off, the switch already tells the runs apart.
            if name in sample.configuration or not _has_switch(name):
                seen.add(sample.configuration.get(name))
    labels = []
    for sample in samples:
        parts = [
            f"{name}={sample.configuration[name]}"
            for name, seen in values[sample.algorithm].items()
            if len(seen) > 1 and name in sample.configuration
        ]
        named = len(values) > 1 or not parts
        labels.append(" ".join([sample.algorithm] * named + parts))
    return labels


def _has_switch(name: str) -> bool:
    return name in ("steps", "members") or (name in OPTIONS and bool(OPTIONS[name].needs))


def _distinct(label: str, samples: Sequence[Sample], notes: list[str]) -> list[Sample]:
    kept: list[Sample] = []
    owners: dict[int, Sample] = {}
    copies: dict[tuple[Path, Path], list[int]] = collections.defaultdict(list)
    for sample in sorted(samples, key=lambda x: (-max(x.steps), -len(x.steps))):
        shared = [seed for seed in sample.seeds if seed in owners]
        if not shared:
            kept.append(sample)
            owners |= dict.fromkeys(sample.seeds, sample)
        elif _is_copy(sample, other := owners[shared[0]]):
            copies[sample.path, other.path] += shared
        else:
            raise InputError(
                f"{other.path} and {sample.path} both hold {counted('seed', shared)} of {label} on "
                f"{sample.task}, with different results. A seed counts once: leave one folder out, or, if "
                "they are different experiments, tell them apart with --names or --tasks"
            )
    for (copy, original), seeds in copies.items():
        notes.append(f"{copy} repeats {counted('seed', seeds)} of {label} from {original}; counted once.")
    return sorted(kept, key=lambda x: x.seeds)


def _is_copy(a: Sample, b: Sample) -> bool:
    if a.seeds != b.seeds or not (steps := sorted(a.steps & b.steps)):
        return False
    column = next(iter(a.histories[0][steps[0]]))
    # A spreadsheet keeps about ten digits.
    return np.allclose(_values(a, column, steps), _values(b, column, steps), 1e-6, 0, equal_nan=True)


def _values(sample: Sample, column: str, steps: Sequence[int]) -> Array:
    return np.array([[history[step][column] for step in steps] for history in sample.histories])


def lowest(samples: Sequence[Sample], column: str) -> dict[str, float]:
    """The lowest finite value on each task, which stands in for a diverged member."""
    found: dict[str, list[float]] = {sample.task: [] for sample in samples}
    for sample in samples:
        found[sample.task] += [row[column] for history in sample.histories for row in history.values()]
    return {task: min(filter(math.isfinite, values), default=math.nan) for task, values in found.items()}


def aligned(
    label: str,
    samples: Sequence[Sample],
    column: str,
    floors: Mapping[str, float],
    until: float,
    notes: list[str],
) -> Runs | None:
    """The values at the steps, up to `until`, that all samples share. Nothing is interpolated."""
    task, own = samples[0].task, [{step for step in x.steps if step <= until} for x in samples]
    if not (steps := sorted(set.intersection(*own))):
        paths = ", ".join(dict.fromkeys(str(sample.path) for sample in samples))
        limit = f" up to {until}" if math.isfinite(until) else ""
        notes.append(f"{label} on {task} is left out: its runs share no evaluation step{limit} ({paths}).")
        return None
    if any(len(each) > len(steps) for each in own):
        notes.append(
            f"{label} on {task}: the runs were evaluated at different steps. Only the steps that all "
            f"share are used, and the last is {steps[-1]}."
        )
    raw = [_values(sample, column, steps) for sample in samples]
    if not all(np.isfinite(x).all() for x in raw) and math.isfinite(floors[task]):
        notes.append(f"On {task}, a diverged member counts as the lowest {column} seen, {floors[task]:.6g}.")
    values = np.array([np.where(np.isfinite(x), x, floors[task]).mean(0) for x in raw])
    return Runs(steps, values, np.array([not np.isfinite(x[:, -1]).any() for x in raw]))
