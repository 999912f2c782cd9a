"""`functional-rl train`: flags for the run's options, the recipe's arguments and the numeric settings."""

import argparse
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium.spaces import Box, Discrete

from functional_rl import tree
from functional_rl.agents import RECIPES
from functional_rl.errors import InputError
from functional_rl.run import recipes
from functional_rl.run.options import OPTIONS
from functional_rl.run.runner import Result
from functional_rl.run.training import train
from functional_rl.types import Agent


def run(argv: Sequence[str]) -> int:
    algorithm = _algorithm(argv)
    parser = _parser(algorithm)
    parsed, rest = parser.parse_known_args(argv)
    given = vars(parsed)
    recipe = recipes.Recipe(given["algorithm"], _pick(given, recipes.arguments(given["algorithm"])))
    options = _pick(given, ["env", "dataset", "out", *(OPTIONS.keys() - recipe.arguments.keys())])
    return exit_status(train(recipe, settings=_settings(rest), **options))


def exit_status(result: Result) -> int:
    """1 if every member diverged, and otherwise 0."""
    return int(len(result.diverged) == tree.leading_size(result.state, "the state"))


def _pick(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _algorithm(argv: Sequence[str]) -> str | None:
    if argv and not argv[0].startswith("-"):
        return argv[0]
    return next((word for word in argv if word in RECIPES), None)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add(group: Any, name: str, kind: Any, help: str, **more: Any) -> None:
    if kind is bool:
        more["action"] = argparse.BooleanOptionalAction
    elif kind is list:
        more |= {"type": int, "nargs": "+", "metavar": "N"}
    else:
        more |= {"type": kind, "metavar": None if "choices" in more else {int: "N", float: "X"}.get(kind)}
    group.add_argument(_flag(name), help=help, **more)


def _parser(algorithm: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="functional-rl train",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="functional-rl train NAME --help lists the arguments and numeric settings of NAME.",
    )
    parser.add_argument("algorithm", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--env", metavar="ID", help="what gymnasium.make takes, module:Id included")
    parser.add_argument("--dataset", metavar="PATH_OR_MINARI_ID", help="what an offline agent learns from")
    parser.add_argument("--out", required=True, metavar="DIR", help="a folder that holds no run yet")
    known = recipes.arguments(algorithm) if algorithm else {}
    sample = _sample_agent(algorithm) if algorithm else None
    for name, field in OPTIONS.items():
        if name in known:
            continue
        default = (sample.run_defaults if sample else {}).get(name, field.default)
        about = field.metadata["help"] + (
            "" if name == "steps" or default == "" else f" (default: {default})"
        )
        if sample and sample.learns_from not in field.metadata["loops"]:
            about = argparse.SUPPRESS
        _add(parser, name, field.type, about, required=name == "steps")
    group = parser.add_argument_group(f"arguments of {algorithm}")
    for name, argument in known.items():
        choices = {"choices": argument.choices} if argument.choices else {}
        _add(group, name, argument.kind, "" if choices else f"(default: {argument.default})", **choices)
    if sample:
        lines = (
            f"  {_flag(name)} X [X ...]\n      {x.help} (default: {x.default:g})"
            for name, x in sample.settings.items()
        )
        parser.epilog = "numeric settings (several values make a grid with the seeds):\n" + "\n".join(lines)
    return parser


def _sample_agent(algorithm: str) -> Agent:
    """The algorithm on a stand-in space, to list its defaults."""
    recipe, box = recipes.Recipe(algorithm), Box(-1, 1, (1,))
    with contextlib.suppress(InputError):
        return recipe.build(box, box)
    return recipe.build(box, Discrete(2))


def _settings(words: Sequence[str]) -> dict[str, list[float]]:
    """Read `--name X ...` groups. Which names exist depends on the agent, so `train` checks them."""
    settings: dict[str, list[float]] = {}
    name = None
    for word in words:
        values = [word]
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            name = flag[2:].replace("-", "_")
            settings[name] = []
        if name is None:
            raise InputError(f"unexpected argument {word!r}")
        try:
            settings[name] += map(float, values)
        except ValueError:
            raise InputError(
                f"{_flag(name)} is no option of this algorithm that takes {values[0]!r}; "
                "a numeric setting takes numbers. See --help"
            ) from None
    return settings
