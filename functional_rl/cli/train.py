"""`functional-rl train`: flags for the run's options, the recipe's arguments and the numeric settings."""

from collections.abc import Iterable, Sequence
from typing import Any

from functional_rl import tree
from functional_rl.agents import RECIPES
from functional_rl.cli import flags
from functional_rl.run import recipes
from functional_rl.run.options import OPTIONS
from functional_rl.run.runner import Result
from functional_rl.run.training import train


def run(argv: Sequence[str]) -> int:
    parser = flags.new_parser("train")
    parser.add_argument("algorithm", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--out", required=True, metavar="DIR", help="a folder that holds no run yet")
    flags.add_run_flags(parser, _algorithm(argv))
    parsed, rest = parser.parse_known_args(argv)
    given = vars(parsed)
    recipe = recipes.Recipe(given["algorithm"], _pick(given, recipes.arguments(given["algorithm"])))
    options = _pick(given, ["env", "dataset", "out", *(OPTIONS.keys() - recipe.arguments.keys())])
    settings = {name: flags.numbers(name, words) for name, words in flags.remaining_flags(argv, rest).items()}
    return exit_status(train(recipe, settings=settings, **options))


def exit_status(result: Result) -> int:
    """1 if every member diverged, and otherwise 0."""
    return int(len(result.diverged) == tree.leading_size(result.state, "the state"))


def _pick(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _algorithm(argv: Sequence[str]) -> str | None:
    if argv and not argv[0].startswith("-"):
        return argv[0]
    return next((word for word in argv if word in RECIPES), None)
