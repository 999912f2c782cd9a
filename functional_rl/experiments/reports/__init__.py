"""`report`: compares runs by interquartile mean, in a table, a plot and arrays."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from functional_rl import checkpoint
from functional_rl._base.errors import InputError, check_count
from functional_rl.core.settings import check_names
from functional_rl.experiments.reports import files
from functional_rl.experiments.reports.comparison import ALL_TASKS, Choices, Report, check_same_step, compare
from functional_rl.experiments.reports.evaluations import HIGHER_IS_BETTER
from functional_rl.experiments.reports.figures import encoded
from functional_rl.experiments.reports.populations import find_runs
from functional_rl.experiments.reports.samples import read_samples
from functional_rl.experiments.reports.table import print_table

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
    """Compare runs by their interquartile mean (IQM), with 95% bootstrap intervals, and print a table.

    Members that differ only in seed and task share a label, such as "lr=0.001". A run of population-based
    training is one sample: the mean of its members. A diverged member's score is minus infinity. A file is
    replaced only if an earlier report wrote it. Reports need the `report` extra.

    Args:
        folders: The folders of one or more runs or sweeps.
        plot: A `.png`, `.svg` or `.pdf` file for the learning curves.
        scores: An `.npz` file for each label's final scores, [runs, tasks], as rliable takes them.
        step: Evaluations after this step are ignored.
        ranges: Maps every task to the two returns that count as 0 and 1, so that tasks can be pooled.
        names: One name for each folder, which replaces that of its algorithm.
        tasks: One name for each folder, which replaces that of its task.
        quiet: Prints nothing.
        metric: A column of `eval.csv` or `metrics.csv` to show in place of the return.
        best: Keeps only each algorithm's label with the highest final IQM.
        order: The labels that come first, in the table and the legend.
        colors: Maps labels to colours that Matplotlib knows, for `plot` and `profile`.
        profile: A file like `plot`, for the share of runs that end above each score.
        versus: A label. The table then gives each other label's probability of improvement over it.

    Returns:
        A `Report`, which a notebook shows as its learning curves.

    >>> tiny = {"warmup": 4, "batch_size": 4, "eval_episodes": 1, "jit": False, "quiet": True}
    >>> recipe = frl.Recipe("dqn", {"hidden": [8]})
    >>> result = frl.train(recipe, "CartPole-v1", steps=8, out="runs/compared", seeds=2, **tiny)
    >>> frl.report("runs/compared", quiet=True).scores["dqn"].shape
    (2, 1)
    """
    if not all(map(importlib.util.find_spec, ("scipy", "matplotlib"))):
        raise InputError("a report needs the report extra: pip install matplotlib scipy")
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
    archive = None if scores is None else Path(scores).expanduser()
    for path in images.values():
        files.check_destination(path, files.IMAGES)
    if len({path.resolve() for path in images.values()}) < len(images):
        raise InputError(f"plot and profile are both {plot}; give each a file of its own")
    if archive:
        files.check_destination(archive, files.SCORES)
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
    if archive or versus is not None:
        check_same_step(result.estimates, result.scores)
    contents = {
        path: files.sealed(encoded(result.figure(colors, profile=kind), path.suffix), path.suffix)
        for kind, path in images.items()
    }
    if archive:
        contents[archive] = files.archived(result.scores, result.tasks)
    if not quiet:
        print_table(result, versus)
    for path, content in contents.items():
        checkpoint.write_atomically(path, content)
    return result
