"""Reads the TOML file of a run or a sweep, whose keys are the command's flags."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functional_rl._base.errors import InputError
from functional_rl.run.fields import KINDS

_LARGEST_BYTES, _MOST_DOTS = 1_000_000, 100


def read(path: Path) -> dict[str, Any]:
    """The file's keys, with underscores for dashes, and their values."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a file of flags")
    # The parser's time grows with the square of a dotted key's parts.
    if re.search(rb"(\.[^.=,\n]*){%d}" % _MOST_DOTS, re.sub(rb"(?m)^[ \t]*#.*", b"", content)):
        raise InputError(
            f"{path} has a key with more than {_MOST_DOTS} parts; write lines such as lr = [1e-3]"
        )
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires: {error}") from None
    except (ValueError, RecursionError) as error:
        # Quoted, which shows invisible characters.
        at = re.search(r"at line (\d+)", str(error))
        line = content.split(b"\n")[int(at[1]) - 1].decode("utf-8-sig") if at else ""
        raise InputError(f"{path} is not valid TOML: {error}" + (line and f": {line[:80]!r}")) from None
    if not table:
        raise InputError(f"{path} is empty: it sets no key")
    found = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and not key.endswith("kwargs"):
            raise InputError(f"{path}: {key!r} is a table; the file has only lines such as lr = [1e-3]")
        if (name := key.replace("-", "_")) in found:
            raise InputError(f"{path} sets {name!r} twice, with dashes and with underscores")
        found[name] = value
    return found


def values(path: Path | None, name: str, given: Any, kind: type) -> list[Any]:
    """One key's values as a list. Where a value is itself a list, several are a list of lists."""
    several = isinstance(given, list) and (
        kind not in (list, tuple) or any(isinstance(x, list) for x in given)
    )

    def checked(value: object, wanted: type) -> object:
        if wanted in (list, tuple) and isinstance(value, list):
            return [checked(x, int if wanted is list else str) for x in value]
        if wanted is int and isinstance(value, float) and value.is_integer():
            return int(value)  # As in steps = 1e6.
        if wanted is float and type(value) is int and abs(value) < 1e300:
            return float(value)
        if type(value) is not wanted:
            raise InputError(f"{path}: {name} must be {KINDS[kind][0]}, or a list of those; got {given!r}")
        return value

    return [checked(value, kind) for value in (given if several else [given])]
