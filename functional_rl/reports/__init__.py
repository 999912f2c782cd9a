"""`report`: compares runs by interquartile mean, in a table, a plot and arrays."""

import importlib.util
import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from functional_rl import checkpoint
from functional_rl.errors import InputError, check_count
from functional_rl.reports.comparison import ALL_TASKS, HIGHER_IS_BETTER, Choices, Report, compare
from functional_rl.reports.figures import encoded
from functional_rl.reports.populations import find_runs
from functional_rl.reports.samples import read_samples
from functional_rl.reports.table import print_table
from functional_rl.settings import check_names

__all__ = ["Report", "report"]


def report(
    *folders: str | Path,
    plot: str | Path | None = None,
    scores: str | Path | None = None,
    step: int | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    names: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    quiet: bool = False,
    metric: str | None = None,
    best: bool = False,
    order: Sequence[str] = (),
    colors: Mapping[str, str] | None = None,
    profile: str | Path | None = None,
    versus: str | None = None,
) -> Report:
    """Compare the runs and sweeps in `folders`, and print a table unless `quiet`.

    `plot` is a `.png`, `.svg` or `.pdf` file for the learning curves, and `profile` one for the performance
    profiles. `scores` is an `.npz` file for rliable. `metric` is a logged column to show in place of the
    return. `best` keeps each algorithm's best label only. Labels in `order` come first, and `colors` maps
    labels to colours. `versus` adds each label's probability of improvement over that one.
    `step` ignores later evaluations. `ranges` maps each task to the returns that count as 0 and 1.
    `names` and `tasks` have one entry per folder, which replaces the name of its algorithm or task.
    A run of population-based training is one sample: the mean of its members.
    """
    if not all(map(importlib.util.find_spec, ("scipy", "matplotlib"))):
        raise InputError("a report needs the report extra: pip install '.[report]'")
    if not folders or not all(isinstance(each, str | Path) for each in folders):
        raise InputError("report takes one or more folders, as in report('a', 'b') or report(*folders)")
    for name, given in {"names": names, "tasks": tasks}.items():
        if given is not None and (isinstance(given, str) or len(given) != len(folders) or not all(given)):
            raise InputError(f"{name} needs one name for each of the {len(folders)} folders, got {given!r}")
    if ALL_TASKS in (tasks or ()):
        raise InputError(f"{ALL_TASKS!r} names the summary of every task; choose another name")
    if step is not None:
        check_count("step", step)
    notes: list[str] = []
    runs = find_runs([Path(each).expanduser() for each in folders], notes)
    images = {kind: Path(x).expanduser() for kind, x in ((False, plot), (True, profile)) if x is not None}
    for path in images.values():
        _check_file(path, (".png", ".svg", ".pdf"))
    if scores is not None:
        _check_file(scores := Path(scores).expanduser(), (".npz",))
        if scores.exists() and not _holds_scores(scores):
            raise InputError(f"{scores} exists and is not a report's scores; choose another name")
    metric = None if metric == "return" else metric
    if (best or versus) and metric not in (None, *HIGHER_IS_BETTER):
        raise InputError(
            f"best and versus take a higher value to be better, which need not hold for {metric}; "
            f"they work with {', '.join(HIGHER_IS_BETTER)}"
        )
    choices = Choices(
        ranges or {}, step or math.inf, metric, best, [order] if isinstance(order, str) else order
    )
    result = compare(read_samples(runs, names, tasks, metric, notes), choices, notes)
    check_names("label", [] if versus is None else [versus], result.scores)
    drawn = {path: encoded(result.figure(colors, profile=kind), path.suffix) for kind, path in images.items()}
    if not quiet:
        print_table(result, versus)
    for path, content in drawn.items():
        checkpoint.write_atomically(path, content)
    if scores is not None:
        checkpoint.write_atomically(scores, _archive(result))
    return result


def _check_file(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _archive(result: Report) -> bytes:
    if not result.scores:
        raise InputError("there are no scores to save: no label has runs on every task")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        # In the comment, so that every array in the file is a score matrix.
        archive.comment = json.dumps({"tasks": result.tasks}).encode()
        for label, matrix in result.scores.items():
            with archive.open(f"{label}.npy", "w") as entry:
                np.save(entry, matrix)
    return file.getvalue()


def _holds_scores(path: Path) -> bool:
    """Data sets are .npz files too, and must not be overwritten."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.startswith(b'{"tasks":')
    except zipfile.BadZipFile:
        return False
