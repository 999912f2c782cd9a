"""Turns what a user types into the function or the values that it names."""

import ast
import contextlib
import importlib
import json
import re
from collections.abc import Callable
from typing import Any

from functional_rl._base.errors import InputError

FUNCTION = re.compile(r"\w[\w.]*:[\w.]+")


def function(name: str) -> Callable[..., Any]:
    """What `module:function` names."""
    if not FUNCTION.fullmatch(name):
        raise InputError(f"expected MODULE:FUNCTION, as in my_module:my_function, got {name!r}")
    module, _, path = name.partition(":")
    try:
        found: object = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"cannot import {name}: {error}. Leave out .py, and run from its folder or put that on PYTHONPATH"
        ) from error
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise InputError(f"the module {module} has no function {path}")
    return found  # type: ignore[no-any-return]


def keyword(word: str) -> tuple[str, object]:
    """`NAME=VALUE`. The value is read as JSON or as a Python literal, and is otherwise text."""
    name, equals, text = word.partition("=")
    if not equals or not name.isidentifier():
        raise InputError(f"expected NAME=VALUE without spaces, as in g=9.8, got {word!r}")
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return name, json.loads(json.dumps(read(text)))
    return name, text


def as_word(value: object) -> str:
    """What `keyword` reads as this value after the equals sign."""
    return json.dumps(value, separators=(",", ":")).replace(" ", "\\u0020")
