"""Decides whether a folder may have the code that it names imported and called.

The user's own state folder lists a checksum of each description that one of their runs wrote, or that they
have trusted. Nothing in a run's folder counts, so neither editing nor unpacking one earns trust.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from functional_rl._base.errors import InputError
from functional_rl.run.store import folder
from functional_rl.run.store.checkpoints import digest

# Any of these with a colon is imported.
_NAMES = ("algorithm", "env", "eval_env", "replay", "wrappers", "eval_wrappers")
# An environment may import what its arguments name, as Gymnasium's adapters for the old Gym do.
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
_NAME_IN_ARGUMENT = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w./-]*")
# A run changes these as it goes on, and they name nothing.
_CHANGING = ("steps", "behaviour", "checksum")


def named_code(content: object) -> list[str]:
    """Each `module:name` in the content of a run.json or a sweep.json."""
    return list(dict.fromkeys(_named(content, "")))


def _named(value: object, place: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _named(inner, place or (key if key in (*_NAMES, *_ARGUMENTS) else ""))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _named(inner, place)
    elif isinstance(value, str) and place in ("wrappers", "eval_wrappers"):
        for word in value.split():
            _, equals, argument = word.partition("=")
            yield from _named(argument, _ARGUMENTS[0]) if equals else _named(word, _NAMES[0])
    elif isinstance(value, str) and place in _ARGUMENTS:
        yield from [value] if _NAME_IN_ARGUMENT.fullmatch(value) else []
    elif isinstance(value, str) and place and ":" in value:
        yield value


def remember(content: folder.Json) -> None:
    """Trust this description from now on. Without a home to write to, each opening needs `trust`."""
    if named_code(content):
        with contextlib.suppress(OSError, RuntimeError):
            entry = _entry(content)
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            entry.touch()


def grant(out: Path) -> None:
    """Trust the run in this folder, or the sweep and all of its populations."""
    paths = [out / folder.DESCRIPTION]
    if (out / folder.SWEEP).exists():
        paths = [out / folder.SWEEP, *out.glob(f"population-*/{folder.DESCRIPTION}")]
    for path in paths:
        remember(folder.read_json(path))


def has(content: folder.Json) -> bool:
    """Whether this description is trusted."""
    with contextlib.suppress(OSError, RuntimeError):
        return _entry(content).exists()
    return False


def require(out: Path, content: folder.Json, used: object) -> None:
    """Refuse the description `content`, if the parts of it that will be `used` name code."""
    names = named_code(used)
    if not names or has(content):
        return
    raise InputError(
        f"opening {out} would import and call {', '.join(map(repr, names)):.2000}, and no run of yours on "
        "this account wrote its description as it stands. If you trust that code and the arguments in the "
        "folder's JSON, add --trust, or trust=True, once"
    )


def _entry(content: folder.Json) -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    state = Path(base) if os.path.isabs(base) else Path.home() / ".local" / "state"
    lasting = {name: x for name, x in {"format": folder.FORMAT, **content}.items() if name not in _CHANGING}
    if isinstance(lasting.get("options"), Mapping):
        lasting["options"] = {name: x for name, x in lasting["options"].items() if name != "steps"}
    return state / "functional_rl" / "trusted" / digest(lasting)
