"""`functional-rl report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from functional_rl._base.errors import InputError
from functional_rl.experiments.reports import report
from functional_rl.experiments.reports.files import default_plot


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="functional-rl report",
        allow_abbrev=False,
        description="Compare runs by interquartile mean (IQM), with 95% bootstrap intervals over seeds. "
        "A run of population-based training is one sample: the mean of its members.",
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="folders of runs or sweeps")
    parser.add_argument(
        "--plot", metavar="FILE", help="a .png, .svg or .pdf (default: report.png in the first DIR)"
    )
    parser.add_argument("--scores", metavar="FILE", help="an .npz with a runs x tasks array for each label")
    parser.add_argument("--step", type=int, metavar="N", help="ignore evaluations after this step")
    parser.add_argument(
        "--range",
        nargs=3,
        action="append",
        default=[],
        metavar=("TASK", "LOW", "HIGH"),
        help="the returns that count as 0 and 1; a score across tasks needs it for every task",
    )
    parser.add_argument("--names", nargs="+", metavar="NAME", help="a name for the algorithm of each DIR")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="a name for the task of each DIR")
    parser.add_argument(
        "--metric", metavar="NAME", help="a column of the logs to show in place of the return"
    )
    parser.add_argument("--best", action="store_true", help="keep only the best label of each algorithm")
    parser.add_argument("--order", nargs="+", default=(), metavar="LABEL", help="these labels come first")
    parser.add_argument("--colors", nargs="+", default=(), metavar="LABEL=COLOR", help="as in sac=tab:red")
    parser.add_argument("--profile", metavar="FILE", help="also draw the performance profiles")
    parser.add_argument(
        "--versus", metavar="LABEL", help="print the probability of improvement over this label"
    )
    given = vars(parser.parse_args(argv))
    given["colors"] = dict(word.rpartition("=")[::2] for word in given["colors"])
    folders = given.pop("folders")
    try:
        ranges = {task: (float(low), float(high)) for task, low, high in given.pop("range")}
    except ValueError as error:
        raise InputError(f"--range takes a task and two numbers: {error}") from None
    given["plot"] = given["plot"] or default_plot(Path(folders[0]).expanduser())
    result = report(*folders, ranges=ranges, **given)
    for path in filter(None, (given["plot"], given["profile"])):
        print(f"Wrote {path}")
    if given["scores"]:
        print(f"Wrote {given['scores']}, with the columns {', '.join(result.tasks)}")
    return 0
