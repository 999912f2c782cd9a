"""The flags that commands share: a run's options, a recipe's arguments and the numeric settings."""

import argparse
import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Box, Discrete

from functional_rl.errors import InputError
from functional_rl.run import recipes
from functional_rl.run.options import OPTIONS
from functional_rl.types import Agent


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def new_parser(command: str) -> argparse.ArgumentParser:
    """A parser whose result holds only the flags that were given."""
    return argparse.ArgumentParser(
        prog=f"functional-rl {command}",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=f"functional-rl {command} NAME --help lists the arguments and numeric settings of NAME.",
    )


def add_run_flags(parser: argparse.ArgumentParser, algorithm: str | None, *, several: bool = False) -> None:
    """Add the sources, options and recipe arguments. With `several`, each flag gathers a list of values."""

    def add(group: Any, name: str, kind: Any, help: str, **more: Any) -> None:
        if kind is bool:
            more["action"] = _Switches if several else argparse.BooleanOptionalAction
        elif kind is list:
            more |= {"type": int, "nargs": "+", "metavar": "N", "action": "append" if several else "store"}
        else:
            more.setdefault("metavar", None if "choices" in more else {int: "N", float: "X"}.get(kind))
            more |= {"type": kind, **({"nargs": "+", "action": "extend"} if several else {})}
        group.add_argument(flag(name), help=help, **more)

    add(parser, "env", str, "what gymnasium.make takes, module:Id included", metavar="ID")
    known = recipes.arguments(algorithm) if algorithm else {}
    sample = sample_agent(algorithm) if algorithm else None
    about = (
        argparse.SUPPRESS
        if sample and sample.learns_from != "dataset"
        else "what an offline agent learns from"
    )
    add(parser, "dataset", str, about, metavar="PATH_OR_MINARI_ID")
    for name, field in OPTIONS.items():
        if name in known:
            continue
        default = (sample.run_defaults if sample else {}).get(name, field.default)
        about = field.metadata["help"] + (
            "" if name == "steps" or default == "" else f" (default: {default})"
        )
        if sample and sample.learns_from not in field.metadata["loops"]:
            about = argparse.SUPPRESS
        add(parser, name, field.type, about, required=name == "steps" and not several)
    group = parser.add_argument_group(f"arguments of {algorithm}")
    for name, argument in known.items():
        choices = {"choices": argument.choices} if argument.choices else {}
        add(group, name, argument.kind, "" if choices else f"(default: {argument.default})", **choices)
    if sample:
        lines = (
            f"  {flag(name)} X [X ...]\n      {x.help} (default: {x.default:g})"
            for name, x in sample.settings.items()
        )
        parser.epilog = "numeric settings (several values make a grid with the seeds):\n" + "\n".join(lines)


class _Switches(argparse.BooleanOptionalAction):
    """Gathers True for each --name, and False for each --no-name."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        setattr(namespace, self.dest, [*earlier, option_string == self.option_strings[0]])


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say where a sweep's populations run."""
    group = parser.add_argument_group("where a sweep runs")
    group.add_argument("--shard", metavar="K/N", help="run every Nth population from the Kth; K is 1 to N")
    group.add_argument(
        "--ray",
        nargs="?",
        const=True,
        type=lambda word: int(word) if word.isdecimal() else word,
        metavar="WORKERS_OR_ADDRESS",
        help="run on Ray: this many local workers (default: all that fit), or a cluster, auto or HOST:PORT",
    )


def sample_agent(algorithm: str) -> Agent:
    """The algorithm on a stand-in space, to list its defaults."""
    recipe, box = recipes.Recipe(algorithm), Box(-1, 1, (1,))
    with contextlib.suppress(InputError):
        return recipe.build(box, box)
    return recipe.build(box, Discrete(2))


def remaining_flags(argv: Sequence[str], rest: Sequence[str]) -> dict[str, list[str]]:
    """Group what the parser left of `argv` into names and values. Which names exist depends on the agent."""
    groups: dict[str, list[str]] = {}
    unclaimed, values = collections.Counter(rest), None
    # By their place in `argv`: in `rest`, a known flag's surplus value would seem to follow an unknown flag.
    for word in argv:
        if word.startswith("--"):
            name, *attached = word[2:].split("=", 1)
            values = groups.setdefault(name.replace("-", "_"), []) if word in rest else None
        else:
            attached = [word]
        if values is not None:
            values += attached
            unclaimed[word] -= 1
    for word in +unclaimed:
        raise InputError(
            f"unexpected argument {word!r}; only numeric settings take several values, or any flag in a sweep"
        )
    return groups


def numbers(name: str, words: Sequence[str]) -> list[float]:
    """The values of a numeric setting's flag."""
    values = []
    for word in words:
        try:
            values.append(float(word))
        except ValueError:
            raise InputError(
                f"{flag(name)} is no option of this algorithm that takes {word!r}; "
                "a numeric setting takes numbers. See --help"
            ) from None
    return values
