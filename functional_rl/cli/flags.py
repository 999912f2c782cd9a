"""Reads the fields of a run from the flags and the TOML file of `train` or `sweep`."""

import argparse
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box, Discrete

from functional_rl._base import naming
from functional_rl._base.errors import InputError
from functional_rl.agents import RECIPES
from functional_rl.cli import files
from functional_rl.core.agent import Agent
from functional_rl.core.settings import check_names
from functional_rl.core.tree_settings import is_tree
from functional_rl.run import recipes
from functional_rl.run.fields import Field
from functional_rl.run.options import OPTIONS, SOURCES

Values = dict[str, list[Any]]
_SETTING = "setting "


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def new_parser(command: str, about: str = "") -> argparse.ArgumentParser:
    """A parser whose result holds only the flags that were given."""
    return argparse.ArgumentParser(
        f"functional-rl {command}",
        description=about,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def search_current_folder() -> None:
    """As under `python -m`, an id such as my_envs:Maze-v0 then finds a module there."""
    sys.path.append(os.getcwd())


def read(
    parser: argparse.ArgumentParser, argv: Sequence[str], own: Mapping[str, Field], *, several: bool
) -> tuple[str, Values, Values, dict[str, Any]]:
    """The algorithm, and the values of its fields, of its numeric settings and of the command's `own` flags.

    With `several`, a field's flag gathers values. Otherwise its last one counts.
    """
    search_current_folder()
    path, algorithm, words = _positionals(argv, {**own, **SOURCES, **OPTIONS})
    written = files.read(path) if path else {}
    single = {name: written.pop(name) for name in ("algorithm", *own) if name in written}
    for name, value in single.items():
        if not (isinstance(value, str) or (name == "memory" and type(value) is int)):
            raise InputError(f"{path}: {name} must be one piece of text in quotes, got {value!r}")
    algorithm = algorithm or single.get("algorithm", "")
    fields = {**SOURCES, **OPTIONS, **(recipes.arguments(algorithm) if algorithm else {})}
    parser.usage = "%(prog)s [FILE.toml] [NAME] [flags] --out DIR"
    for name, field in own.items():
        parser.add_argument(flag(name), help=field.help, metavar="DIR" if name == "out" else "SIZE")
    wants_help = algorithm and {"-h", "--help"} & {*words}
    _add_fields(parser, fields, algorithm, several, sample_agent(algorithm) if wants_help else None)
    controls = {name: single[name] for name in own if name in single} | _parse(parser, words)
    if not algorithm:
        misspelt = [name for name, x in written.items() if name not in fields and str(x) in RECIPES]
        check_names("key", misspelt, ["algorithm"])
        raise InputError(f'name an algorithm: {parser.prog} td3 ..., or algorithm = "td3" in a file')
    given = {n: controls.pop(n) if several else [controls.pop(n)] for n in fields if n in controls}
    for name in (name for name in given if fields[name].kind is dict):
        given[name] = [table for words in given[name] for table in _tables(words, several)]
    typed = {n.removeprefix(_SETTING): controls.pop(n) for n in list(controls) if n.startswith(_SETTING)}
    # A part may bring settings of its own, so an unknown name with numbers is left for the run to judge.
    try:
        settings = {name: _numbers(name, values) for name, values in typed.items()}
        for name in [name for name in written if name not in (*given, *settings)]:
            kind = fields[name].kind if name in fields else float
            (given if name in fields else settings)[name] = files.values(path, name, written[name], kind)
        for name in sorted({"steps", "out"} - {*given, *controls}):
            raise InputError(f"{parser.prog} needs {flag(name)}, or the key {name} in a file")
    except InputError:
        known = {*fields, *own, *getattr(sample_agent(algorithm), "settings", ())}
        check_names("key", written, known)
        check_names("flag", typed, known)
        raise
    return algorithm, given, settings, controls


def _positionals(argv: Sequence[str], fields: Mapping[str, Field]) -> tuple[Path | None, str, list[str]]:
    """Take out the file and the algorithm, on which the other flags depend."""
    path, algorithm, take_text = None, "", [flag(name) for name, x in fields.items() if x.kind is str]
    words: list[str] = []
    for word in (word for word in argv if word != "--"):
        leading = not words and not word.startswith("-")
        free = not word.startswith("-") and not (words and words[-1] in take_text)
        is_like_a_path = ("." in word or "/" in word) and ":" not in word
        is_file = word.lower().endswith(".toml") or (leading and is_like_a_path)
        if free and is_file and path is None:
            path = Path(word)
        elif (
            free
            and not is_file
            and not algorithm
            and (leading or word in RECIPES or _is_own_algorithm(word, words))
        ):
            algorithm = word
        else:
            words.append(word)
    return path, algorithm, words


def _is_own_algorithm(word: str, before: Sequence[str]) -> bool:
    """Whether it is MODULE:FUNCTION after flags, and no value of the latest one."""
    latest = next((x for x in reversed(before) if x.startswith("--")), "")
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", word)) and not re.search(
        "wrappers|env|replay|keys|ray", latest
    )


def _add_fields(
    parser: argparse.ArgumentParser,
    fields: Mapping[str, Field],
    algorithm: str,
    several: bool,
    sample: Agent | None,
) -> None:
    """A `sample` agent tells the help which options apply, and their defaults."""
    own = parser.add_argument_group(f"arguments of {algorithm}")
    arguments = algorithm and recipes.arguments(algorithm)
    for name, field in fields.items():
        default = (sample.run_defaults if sample and name not in arguments else {}).get(name, field.default)
        has_default = name != "steps" and default not in ("", None, (), {})
        about = field.help + (f" (default: {default})" if has_default else "")
        form: dict[str, Any] = {
            "help": argparse.SUPPRESS if sample and sample.learns_from not in field.loops else about
        }
        if field.kind is bool:
            form["action"] = _Switches if several else argparse.BooleanOptionalAction
        elif field.kind is list:
            form |= {"type": int, "nargs": "+", "metavar": "N", "action": "append" if several else "store"}
        elif field.kind in (tuple, dict):
            words = {"nargs": "+", "metavar": "WORD" if field.kind is tuple else "NAME=VALUE"}
            form |= {**words, "action": "append" if several else "extend"}
        else:
            metavar = {int: "N", float: "X"}.get(field.kind)
            form |= {"type": field.kind, "choices": field.choices or None, "metavar": metavar}
            form |= {"nargs": "+", "action": "extend"} if several else {}
        (own if name in arguments else parser).add_argument(flag(name), **form)
    parser.epilog = (
        f"NAME is one of: {', '.join(RECIPES)}; or MODULE:FUNCTION.\nWith a NAME, --help lists its own flags."
    )
    if sample:
        lines = (
            f"  {flag(n)} X [X ...]\n      {x.help} (default: {x.default:g})"
            for n, x in sample.settings.items()
            if not is_tree(x.default)
        )
        parser.epilog = "numeric settings (several values make a grid with the seeds):\n" + "\n".join(lines)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, Any]:
    """Every flag that the parser does not know is taken for a numeric setting."""
    # Before Python 3.14, argparse takes -1e-3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    unknown = dict.fromkeys(word.partition("=")[0] for word in parser.parse_known_args(words)[1])
    settings = [word for word in unknown if word.startswith("--") and word.strip("-")]
    for name in settings:
        parser.add_argument(name, nargs="*", action="extend", dest=_SETTING + name[2:].replace("-", "_"))
    # After --lr=1e-3, argparse would take no further value.
    words = [x for word in words for x in (word.split("=", 1) if word.split("=")[0] in settings else [word])]
    parsed, rest = parser.parse_known_args(words)
    for word in rest:
        raise InputError(
            f"unexpected argument {word!r}; only numeric settings take several values, or any flag in a sweep"
        )
    return vars(parsed)


def _tables(words: Sequence[str], several: bool) -> list[dict[str, object]]:
    """In a sweep, a name that is given again makes a grid. In a run, its last value counts."""
    columns: Values = {}
    for name, value in map(naming.keyword, words):
        columns[name] = [*columns.get(name, []), value] if several else [value]
    return [dict(zip(columns, values, strict=True)) for values in itertools.product(*columns.values())]


def _numbers(name: str, words: Sequence[str]) -> list[float]:
    with contextlib.suppress(ValueError):
        if words:
            return [float(word) for word in words]
    raise InputError(f"{flag(name)} needs one or more numbers, got {' '.join(words)!r}. See --help")


class _Switches(argparse.BooleanOptionalAction):
    """Gathers True for each --name, and False for each --no-name."""

    def __call__(
        self, parser: object, namespace: object, values: Any, option_string: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest, [])
        setattr(namespace, self.dest, [*earlier, option_string == self.option_strings[0]])


def sample_agent(algorithm: str) -> Agent | None:
    """The algorithm on stand-in spaces, to list its defaults."""
    for actions in (Box(-1, 1, (1,)), Discrete(2)):
        with contextlib.suppress(Exception):  # A user's own may need other spaces, and fail in any way.
            return recipes.Recipe(algorithm).build(Box(-1, 1, (1,)), actions)
    return None


def split(algorithm: str, given: Mapping[str, object]) -> dict[str, Any]:
    """One value for each field, as the arguments of `train` or `sweep`."""
    own = recipes.arguments(algorithm)
    recipe = recipes.Recipe(algorithm, {name: x for name, x in given.items() if name in own})
    return {"agent": recipe, **{name: x for name, x in given.items() if name not in own}}
