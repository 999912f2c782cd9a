"""The `functional-rl` command."""

import argparse
import atexit
import gc
import importlib
import sys
import warnings
from collections.abc import Sequence

from functional_rl._base.errors import SUMMARY, InputError
from functional_rl._base.version import __version__

# Each is a module here with `run(arguments)`, imported only when it is used.
_COMMANDS = {
    "train": "train a population of seeds and settings",
    "resume": "go on from a checkpoint, or extend a finished run",
    "sweep": "train a grid that needs several populations",
    "report": "compare runs in a table and a plot",
    "evaluate": "score a run on new episodes, or record a video",
    "export": "write one member's policy to a file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="functional-rl",
        epilog="commands:\n" + "\n".join(f"  {name:10}{about}" for name, about in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see functional-rl COMMAND --help")
    parsed = parser.parse_args(argv)
    # A last search for garbage among torch's objects would add a second or two to every command.
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)  # type: ignore[assignment]
        try:
            status: int = importlib.import_module(f"{__name__}.{parsed.command}").run(parsed.arguments)
        except Exception as error:
            if not isinstance(error, InputError | OSError) and not hasattr(error, SUMMARY):
                raise
            print(f"error: {getattr(error, SUMMARY, error)}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
    return status
