"""`functional-rl train`."""

from collections.abc import Sequence

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.cli import flags
from functional_rl.run.fields import Field
from functional_rl.run.runner import Result
from functional_rl.run.training import train

_ABOUT = "The keys of FILE.toml are these flags and `algorithm`; a flag replaces its key."


def run(argv: Sequence[str]) -> int:
    own = {"out": Field(str, help="a folder that holds no run yet")}
    parser = flags.new_parser("train", _ABOUT)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in the folder")
    algorithm, given, settings, controls = flags.read(parser, argv, own, several=False)
    for name in (name for name, values in given.items() if len(values) != 1):
        raise InputError(
            f"{name} takes one value in a run, got {given[name]}; functional-rl sweep takes several"
        )
    fixed = flags.split(algorithm, {name: values[0] for name, values in given.items()})
    return exit_status(train(**fixed, settings=settings, **controls))


def exit_status(result: Result) -> int:
    """1 if every member diverged, and otherwise 0."""
    return int(len(result.diverged) == tree.leading_size(result.state, "the state"))
