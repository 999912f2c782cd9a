"""`Report`: the numbers that the table, the plot and the scores file show."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functional_rl.envs.groups import Array
from functional_rl.errors import InputError
from functional_rl.reports.estimates import Estimate, estimate, final_scores
from functional_rl.reports.groups import Runs, aligned, grouped, lowest
from functional_rl.reports.samples import Sample
from functional_rl.settings import check_names

ALL_TASKS = "all tasks"
_FEW_RUNS = 5


class Report(NamedTuple):
    """`scores[label]` is [runs, tasks], as rliable takes it, with columns in the order of `tasks`.

    `estimates[task][label]` is an `Estimate`; with several tasks, there is also the task "all tasks".
    `measure` says what the numbers are, and `notes` name all that is missing, unfinished or diverged.
    """

    scores: dict[str, Array]
    tasks: list[str]
    estimates: dict[str, dict[str, Estimate]]
    measure: str
    notes: list[str]


def compare(
    samples: Sequence[Sample], ranges: Mapping[str, Sequence[float]], until: float, notes: list[str]
) -> Report:
    """Work out a report. `notes` holds what reading the samples has already found."""
    rows = (row for sample in samples for history in sample.histories for row in history.values())
    column = "score" if not ranges and all("score" in row for row in rows) else "return"
    floors = lowest(samples, column)
    if ranges and samples:
        _check_ranges(ranges, list(floors))
    groups: dict[str, dict[str, Runs]] = {}
    for label, by_task in grouped(samples, notes).items():
        for task, own in by_task.items():
            if runs := aligned(label, own, column, floors, until, notes):
                low, high = ranges.get(task, (0, 1))
                groups.setdefault(label, {})[task] = runs._replace(values=(runs.values - low) / (high - low))
    if not groups:
        raise InputError(" ".join(["there is nothing to report.", *notes]))
    tasks = sorted({task for by_task in groups.values() for task in by_task})
    estimates = {
        task: {label: estimate([by_task[task]]) for label, by_task in groups.items() if task in by_task}
        for task in tasks
    }
    complete = {
        label: list(by_task.values()) for label, by_task in groups.items() if len(by_task) == len(tasks)
    }
    if len(tasks) > 1 and complete:
        estimates[ALL_TASKS] = {label: estimate(each) for label, each in complete.items()}
        if column == "return" and not ranges:
            notes.append(f'"{ALL_TASKS}" pools raw returns, whose scales may differ; normalise with --range.')
    notes += _gaps(groups, tasks)
    scores = {label: final_scores(each) for label, each in complete.items()}
    return Report(
        scores, tasks, estimates, "normalised return" if ranges else column, [*dict.fromkeys(notes)]
    )


def _check_ranges(ranges: Mapping[str, Sequence[float]], tasks: Sequence[str]) -> None:
    check_names("task", ranges, tasks)
    for task in tasks:
        bounds = ranges.get(task, ())
        if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise InputError(
                f"{task} needs a range of two finite returns, the lower first; got {list(bounds)}"
            )


def _gaps(groups: Mapping[str, Mapping[str, Runs]], tasks: Sequence[str]) -> list[str]:
    notes = []
    for label, by_task in groups.items():
        counts = {len(runs.values) for runs in by_task.values()}
        if absent := [task for task in tasks if task not in by_task]:
            notes.append(
                f'{label} has no runs on {", ".join(absent)}: it is not in "{ALL_TASKS}" or the scores.'
            )
        elif len(counts) > 1:
            notes.append(
                f'{label} has more runs on some tasks: "{ALL_TASKS}" and the scores take the first '
                f"{min(counts)} of each, by seed."
            )
        if 1 in counts:
            notes.append("A single run has no interval.")
        if any(1 < count < _FEW_RUNS for count in counts):
            notes.append(f"With fewer than {_FEW_RUNS} runs, a bootstrap interval is much too narrow.")
    for task in tasks:
        if len(ends := {own[task].steps[-1] for own in groups.values() if task in own}) > 1:
            notes.append(
                f"On {task} the rows end at different steps; --step {min(ends)} cuts them all there."
            )
    return notes
