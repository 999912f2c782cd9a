"""Finds the line of the user's code that is running, or that an error came from."""

import functools
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import numpy as np
import torch

from functional_rl._base.errors import SUMMARY, InputError

_LIBRARIES = (
    "<frozen",
    "<string>",
    *(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, np.__file__, Path(__file__).parents[1])),
)
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib"))
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def _distance(file: str) -> int | None:
    """0 for the user's own file, 1 for an installed package, and None for the libraries that we run on."""
    if file.startswith(_LIBRARIES) or f"{os.sep}optree{os.sep}" in file:
        return None
    return 1 if file.startswith(_INSTALLED) else None if file.startswith(_STANDARD) else 0


def _nearest(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The frames go from the innermost outwards."""
    installed = None
    for frame, line in frames:
        distance = _distance(frame.f_code.co_filename)
        if distance == 0:
            return f"{frame.f_code.co_filename}:{line}"
        if distance == 1 and installed is None:
            installed = f"{frame.f_code.co_filename}:{line}"
    return installed


def running_line() -> str | None:
    return _nearest(traceback.walk_stack(sys._getframe(1)))


def line_inside(outermost: FrameType) -> str | None:
    """As `running_line`, but only among the calls that this frame has made."""
    frames = traceback.walk_stack(sys._getframe(1))
    return _nearest(itertools.takewhile(lambda pair: pair[0] is not outermost, frames))


def refusal(message: str, line: str | None) -> InputError:
    """An error about something that happened earlier, at this line."""
    error = InputError(f"{message} (at {line})" if line else message)
    vars(error)["line"] = line
    return error


def name_the_line(error: Exception, otherwise: str | None = None) -> None:
    """Put the file and line in an error's message, since a command shows no traceback for bad input."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    line = _nearest(frames) or otherwise or running_line()
    if line is None or vars(error).get("line"):
        return
    vars(error)["line"] = line
    if isinstance(error, InputError):
        error.args = (f"{error} (at {line})",)
    else:
        error.add_note(f"jit was tracing {line}")
    if hasattr(error, SUMMARY):
        vars(error)[SUMMARY] = f"{getattr(error, SUMMARY)} (at {line})"
