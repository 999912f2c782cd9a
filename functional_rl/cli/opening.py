"""What the commands that open a run's folder share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from functional_rl._base import naming
from functional_rl.cli import flags
from functional_rl.run.store import folder, trust


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """Add the folder and the shared flags, and return the values that were given."""
    parser.add_argument("out", metavar="DIR", help="the folder of a run or a sweep")
    parser.add_argument("--dataset", metavar="PATH", help="where the data set is now, if it has moved")
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="the run's credentials, such as an api_key, which no folder stores",
    )
    parser.add_argument(
        "--trust", action="store_true", help="let a folder that you did not make run the code that it names"
    )
    parser.add_argument(
        "--allow-changes", action="store_true", help="go on although the agent or an environment has changed"
    )
    given = vars(parser.parse_args(argv))
    if "env_kwargs" in given:
        given["env_kwargs"] = dict(map(naming.keyword, given["env_kwargs"]))
    given["out"] = out = Path(given["out"]).expanduser()
    content = folder.read_json(out / (folder.SWEEP if (out / folder.SWEEP).exists() else folder.DESCRIPTION))
    # Libraries try to import many modules, and the current folder may be one that the user was sent.
    if trust.named_code(given) or (trust.named_code(content) and ("trust" in given or trust.has(content))):
        flags.search_current_folder()
    return given
