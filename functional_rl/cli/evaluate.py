"""`functional-rl evaluate`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from functional_rl.cli import opening
from functional_rl.cli.flags import new_parser
from functional_rl.scoring import evaluate


def run(argv: Sequence[str]) -> int:
    parser = new_parser("evaluate", "Score each member on the same new episodes. The folder is not changed.")
    parser.add_argument("--episodes", type=int, metavar="N", help="episodes for each member (default: 100)")
    parser.add_argument("--best", action="store_true", help="take the weights that --keep-best kept")
    parser.add_argument("--member", type=int, metavar="I", help="only this member")
    parser.add_argument("--video", metavar="FILE", help="a new .gif of the first member's first episode")
    parser.add_argument("--env", metavar="ID", help="for an offline run that had no environment")
    parser.add_argument(
        "--eval-env", metavar="ID", help="in place of the environment that the run evaluated in"
    )
    given = opening.parse(parser, argv)
    table = Table(*(Column(name, justify="right") for name in ("member", "episodes", "return", "return_std")))
    for member, returns in evaluate(**given).items():
        table.add_row(str(member), str(len(returns)), f"{returns.mean():.6g}", f"{returns.std():.3g}")
    Console().print(table)
    if "video" in given:
        print(f"Wrote {given['video']}")
    return 0
