"""`functional-rl resume`."""

import argparse
from collections.abc import Sequence

from functional_rl.cli.train import exit_status
from functional_rl.run.training import resume


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="functional-rl resume", allow_abbrev=False)
    parser.add_argument("out", metavar="DIR", help="the folder of a run")
    parser.add_argument("--steps", type=int, metavar="N", help="extend the run to this many steps")
    parser.add_argument("--dataset", metavar="PATH", help="where the data set is now, if it has moved")
    return exit_status(resume(**vars(parser.parse_args(argv))))
