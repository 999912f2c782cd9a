"""Sorts samples by label and task, and lines each group up as one array."""

import collections
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array
from functional_rl.experiments.reports.evaluations import HIGHER_IS_BETTER, UNWRAPPED
from functional_rl.experiments.reports.samples import Sample
from functional_rl.run.members import counted
from functional_rl.run.options import OPTIONS


class Runs(NamedTuple):
    """The runs of one label on one task, by seed. `values` is [runs, steps], and `diverged` is [runs].

    `unwrapped` holds the last returns of the task itself, if the values are shaped ones.
    """

    steps: list[int]
    values: Array
    diverged: Array
    unfinished: bool
    unwrapped: Array | None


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
    for sample in sorted(samples, key=lambda x: (-max(x.steps, default=0), -len(x.steps))):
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
    """[members, steps], with NaN where a member has diverged."""
    return np.array(
        [[history.get(step, {}).get(column, math.nan) for step in steps] for history in sample.histories]
    )


def _ranked(samples: Sequence[Sample], column: str, steps: Sequence[int]) -> Array:
    """[runs, steps]. Any finite stand-in for a diverged member could be more than it would have earned."""
    last = -math.inf if column in HIGHER_IS_BETTER else math.nan  # A loss has no worst end that we know of.
    found = (_values(sample, column, steps) for sample in samples)
    return np.array([np.where(np.isfinite(x), x, last).mean(0) for x in found])


def _shared_steps(samples: Sequence[Sample], until: float) -> list[int]:
    """A run that has diverged for good needs no later rows, so its stopping cuts no other run short."""
    steps = {step for sample in samples for step in sample.steps if step <= until}
    return sorted(step for step in steps if all(step >= x.lost_at or step in x.steps for x in samples))


def aligned(
    label: str, samples: Sequence[Sample], column: str, until: float, notes: list[str]
) -> Runs | None:
    """The values at the steps, up to `until`, that all samples share. Nothing is interpolated."""
    task, steps = samples[0].task, _shared_steps(samples, until)
    if not steps:
        paths = ", ".join(dict.fromkeys(str(sample.path) for sample in samples))
        limit = f" up to {until}" if math.isfinite(until) else ""
        notes.append(f"{label} on {task} is left out: its runs share no evaluation step{limit} ({paths}).")
        return None
    if any(step <= until and step < x.lost_at for x in samples for step in x.steps.difference(steps)):
        notes.append(
            f"{label} on {task}: the runs were evaluated at different steps. Only the steps that all "
            f"share are used, and the last is {steps[-1]}."
        )
    values = _ranked(samples, column, steps)
    if np.isneginf(values).any():
        notes.append(f"A diverged member ranks below every other: its {column} counts as -inf.")
    unfinished = any(x.lost_at == math.inf and max(x.steps) < min(x.planned, until) for x in samples)
    has_both = column == "return" and all(UNWRAPPED in row for x in samples for row in x.rows)
    unwrapped = _ranked(samples, UNWRAPPED, steps[-1:])[:, 0] if has_both and samples[0].is_shaped else None
    return Runs(steps, values, ~np.isfinite(values[:, -1]), unfinished, unwrapped)
