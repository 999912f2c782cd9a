"""`functional-rl export`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.cli import opening
from functional_rl.cli.flags import new_parser
from functional_rl.experiments.exporting import check_destination, example, export, named_inputs
from functional_rl.experiments.reports.evaluations import read_evaluations
from functional_rl.experiments.sweeps.record import run_folders
from functional_rl.run.store import folder, states, trust
from functional_rl.run.training import load_run


def run(argv: Sequence[str]) -> int:
    parser = new_parser("export", "Write one member's greedy policy, as of the run's latest evaluation.")
    parser.add_argument("--member", type=int, required=True, metavar="I", help="its number in eval.csv")
    parser.add_argument("--to", type=Path, required=True, metavar="FILE", help="a new .pt2 or .onnx file")
    parser.add_argument("--best", action="store_true", help="take the weights that --keep-best kept")
    given = opening.parse(parser, argv)
    top, number, to = (given.pop(name) for name in ("out", "member", "to"))
    check_destination(to)
    if "trust" in given:
        trust.grant(top)
    [out] = run_folders(top, number)
    trained = load_run(out, **given)
    row = [member.number for member in trained.members].index(number)
    member = trained.agent, tree.take(trained.state, row), trained.observation_space
    export(*member, to)
    if "best" not in given and number in states.diverged_members(out):
        print(f"Member {number} diverged, so these are its last finite weights.")
    print(f"Wrote member {number} (seed {trained.members[row].seed}) to {to}. It takes")
    for name, leaf in named_inputs(example(*member)).items():
        shape = ", ".join(map(str, ("N", *leaf.shape[1:])))
        print(f"  {name}: {str(leaf.dtype).removeprefix('torch.')} [{shape}]")
    seeds = {own.number: own.seed for own in trained.members}
    _warn_if_unfinished(out, seeds, folder.read_json(out / folder.DESCRIPTION)["options"]["steps"])
    return 0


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
