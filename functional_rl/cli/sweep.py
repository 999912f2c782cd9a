"""`functional-rl sweep`: the flags of `train` with several values each, or a file of them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from functional_rl.agents import RECIPES
from functional_rl.cli import flags, sweep_file
from functional_rl.errors import InputError
from functional_rl.run import recipes
from functional_rl.run.members import LARGEST_POPULATION
from functional_rl.run.options import OPTIONS
from functional_rl.run.sweeps.request import MOST_POPULATIONS, SHARED_OPTIONS
from functional_rl.run.sweeps.sweeping import SweepResult, sweep
from functional_rl.settings import check_names

_ONCE = ("algorithm", "out", "memory")
_TAKE_A_NAME = ("--out", "--env", "--dataset", "--replay-dir")
_ABOUT = f"""\
NAME is one of: {", ".join(RECIPES)}.
The keys of FILE.toml are these flags and `algorithm`; a flag replaces its key.

Several values make a grid. Numeric settings and seeds share a population, and each
combination of the others gets its own: --batch-size 64 256, --hidden 64 64 --hidden 256 256,
--prioritized --no-prioritized. At most {LARGEST_POPULATION:,} members in {MOST_POPULATIONS:,} populations.
Run the same command again to go on where it stopped."""


def run(argv: Sequence[str]) -> int:
    path, algorithm, words = _positionals(argv)
    written = sweep_file.read(path) if path else {}
    single = {name: written.pop(name) for name in _ONCE if name in written}
    for name, value in single.items():
        if not (isinstance(value, str) or (name == "memory" and type(value) is int)):
            raise InputError(f"{path}: {name} must be one piece of text in quotes, got {value!r}")
    algorithm = algorithm or single.get("algorithm")
    parsed, rest = _parser(algorithm).parse_known_args(words)
    if algorithm is None:
        # A misspelt key is the likelier cause.
        for name in written.keys() - {*OPTIONS, "env", "dataset"}:
            if isinstance(written[name], str) and written[name] in RECIPES:
                check_names("key", [name], _ONCE)
        raise InputError('name an algorithm: functional-rl sweep td3 ..., or algorithm = "td3" in the file')
    given = vars(parsed)
    controls: dict[str, Any] = {name: single[name] for name in ("out", "memory") if name in single}
    controls |= {n: given.pop(n) for n in ("out", "memory", "shard", "ray", "dry_run") if n in given}
    remaining = flags.remaining_flags(words, rest)
    return exit_status(sweep(**_arguments(algorithm, path, written, given, remaining, controls)))


def exit_status(result: SweepResult) -> int:
    """1 if every member diverged, and otherwise 0."""
    return int(len(result.diverged) == sum(len(population.members) for population in result.populations))


def _positionals(argv: Sequence[str]) -> tuple[Path | None, str | None, list[str]]:
    """Take out the file and the algorithm, on which the other flags depend."""
    path, algorithm = None, None
    words: list[str] = []
    for word in argv:
        leading = not words and not word.startswith("-")
        free = not word.startswith("-") and not (words and words[-1] in _TAKE_A_NAME)
        is_file = word.lower().endswith(".toml") or (leading and ("." in word or "/" in word))
        if free and is_file and path is None:
            path = Path(word)
        elif free and not is_file and algorithm is None and (leading or word in RECIPES):
            algorithm = word
        else:
            words.append(word)
    return path, algorithm, words


def _parser(algorithm: str | None) -> argparse.ArgumentParser:
    parser = flags.new_parser("sweep")
    parser.usage = "%(prog)s [FILE.toml] [NAME] [flags] --out DIR"
    parser.description = _ABOUT
    parser.add_argument("--out", metavar="DIR", help="a new folder, or one that holds this sweep")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and write nothing")
    parser.add_argument(
        "--memory", metavar="SIZE", help="split a larger population, as in 8GB (default: 80%% of free memory)"
    )
    flags.add_sweep_flags(parser)
    flags.add_run_flags(parser, algorithm, several=True)
    return parser


def _arguments(
    algorithm: str,
    path: Path | None,
    written: dict[str, Any],
    given: dict[str, list[Any]],
    remaining: dict[str, list[str]],
    controls: dict[str, Any],
) -> dict[str, Any]:
    """The arguments of `sweep`, from the file's keys, the parsed flags and the words that are left."""
    of_recipe = recipes.arguments(algorithm)
    kinds: dict[str, Any] = {"env": str, "dataset": str, **{name: x.type for name, x in OPTIONS.items()}}
    kinds |= {name: argument.kind for name, argument in of_recipe.items()}
    named = {*written, *given, *controls}
    missing = [name for name in ("steps", "out") if name not in named]
    missing += [] if named & {"env", "dataset"} else ["env"]
    known = {*kinds, *_ONCE, *flags.sample_agent(algorithm).settings}
    settings: dict[str, list[float]] = {}
    # A part may bring settings of its own, so an unknown name with numbers is left for `sweep` to judge.
    try:
        for name, words in remaining.items():
            if not words:
                raise InputError(f"{flags.flag(name)} needs one or more numbers")
            settings[name] = flags.numbers(name, words)
        for name in [name for name in written if name not in (*given, *settings)]:
            assert path
            values = sweep_file.values(path, name, written[name], kinds.get(name, float))
            (given if name in kinds else settings)[name] = values
        if missing:
            raise InputError(f"the sweep needs {flags.flag(missing[0])}, or the key {missing[0]} in its file")
    except InputError:
        check_names("key", written, known)
        check_names("flag", remaining, {*known, "shard", "ray", "dry_run"} - {"algorithm"})
        raise
    for name in SHARED_OPTIONS:
        if len(given.get(name, [0])) != 1:
            hint = "; it is a count, and --first-seed says where to start" if name == "seeds" else ""
            raise InputError(f"{name} takes one value for the whole sweep, got {given[name]}{hint}")
    fixed = {name: values[0] for name, values in given.items() if len(values) == 1}
    return {
        "agent": recipes.Recipe(algorithm, {name: fixed.pop(name) for name in of_recipe if name in fixed}),
        "settings": settings,
        "static": {name: values for name, values in given.items() if len(values) != 1},
        **fixed,
        **controls,
    }
