"""`functional-rl resume`."""

from collections.abc import Sequence

from functional_rl._base.errors import InputError
from functional_rl.cli import flags, opening, sweep, train
from functional_rl.experiments.sweeps.sweeping import resume_sweep
from functional_rl.run.store import folder
from functional_rl.run.training import resume


def run(argv: Sequence[str]) -> int:
    parser = flags.new_parser("resume")
    parser.add_argument("--steps", type=int, metavar="N", help="extend the run to this many steps")
    parser.add_argument("--eval-max-steps", type=int, metavar="N", help="where an evaluation cuts an episode")
    sweep.add_places(parser)
    given = opening.parse(parser, argv)
    if (given["out"] / folder.SWEEP).exists():
        if "eval_max_steps" in given:
            raise InputError("--eval-max-steps is for one run; resume the sweep's run that stopped")
        return sweep.exit_status(resume_sweep(**given))
    if given.keys() & {"shard", "ray"}:
        raise InputError(f"--shard and --ray are for a sweep, and {given['out']} has no {folder.SWEEP}")
    return train.exit_status(resume(**given))
