"""`functional-rl export`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from functional_rl import tree
from functional_rl.cli.flags import new_parser
from functional_rl.errors import InputError
from functional_rl.exporting import check_destination, example, export, named_inputs
from functional_rl.reports.evaluations import read_evaluations
from functional_rl.reports.populations import counted, populations
from functional_rl.run.store import folder
from functional_rl.run.training import load_run


def run(argv: Sequence[str]) -> int:
    parser = new_parser("export", "Write one member's greedy policy, as of the run's latest evaluation.")
    parser.add_argument("out", type=Path, metavar="DIR", help="the folder of a run or a sweep")
    parser.add_argument("--member", type=int, required=True, metavar="I", help="its number in eval.csv")
    parser.add_argument("--to", type=Path, required=True, metavar="FILE", help="a new .pt2 or .onnx file")
    parser.add_argument("--dataset", metavar="PATH", help="where the data set is now, if it has moved")
    given = parser.parse_args(argv)
    check_destination(given.to)
    out = _run_with(given.out, given.member)
    described = folder.read_json(out / folder.DESCRIPTION)
    if not (out / folder.STATE).exists():
        raise InputError(f"{out} has no {folder.STATE}, which a run writes at each evaluation")
    trained = load_run(out, dataset=vars(given).get("dataset"))
    numbers = [member.number for member in trained.members]
    if given.member not in numbers:
        raise InputError(f"{out} has no member {given.member}, only {counted('member', numbers)}")
    row = numbers.index(given.member)
    export(trained.agent, tree.take(trained.state, row), trained.observation_space, given.to)
    print(f"Wrote member {given.member} (seed {trained.members[row].seed}) to {given.to}. It takes")
    for name, leaf in named_inputs(example(trained.observation_space)).items():
        shape = ", ".join(map(str, ("N", *leaf.shape[1:])))
        print(f"  {name}: {str(leaf.dtype).removeprefix('torch.')} [{shape}]")
    seeds = {member.number: member.seed for member in trained.members}
    _warn_if_unfinished(out, seeds, described["options"]["steps"])
    return 0


def _run_with(top: Path, member: int) -> Path:
    if not (top / folder.SWEEP).exists():
        return top
    found = populations(top)
    for name, (numbers, _) in found.items():
        if member in numbers:
            if not (top / name / folder.DESCRIPTION).exists():
                raise InputError(
                    f"member {member} is in {name}, which has not run in {top}; try another shard"
                )
            return top / name
    known = counted("member", (number for numbers, _ in found.values() for number in numbers))
    raise InputError(f"{top} has no member {member}, only {known}")


def _warn_if_unfinished(out: Path, seeds: dict[int, int], planned: int) -> None:
    try:
        histories = read_evaluations(out / folder.EVALUATIONS, seeds, [])
    except InputError as error:  # The policy does not depend on the log.
        warnings.warn(f"cannot tell whether the run has finished: {error}", stacklevel=2)
        return
    if (step := max((step for own in histories.values() for step in own), default=planned)) < planned:
        warnings.warn(
            f"{out} is unfinished: its latest evaluation is at step {step} of {planned}", stacklevel=2
        )
