"""`Field`: one named value of a run. Flags, files, help and the manual's tables are all made from fields."""

import json
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from functional_rl._base.errors import InputError, check_count

# Each kind of value: what it is called, and the Python types that it may have.
KINDS: dict[type, tuple[str, Any]] = {
    int: ("a whole number", numbers.Integral),
    float: ("a number", numbers.Real),
    bool: ("true or false", bool),
    str: ("text", str),
    list: ("a list of whole numbers", list | tuple),
    tuple: ("a list of words", list | tuple),
    dict: ("a table of names and plain values", Mapping),
}


class Field(NamedTuple):
    """It applies to agents that learn from `loops`, once `needs` is on. `neutral` leaves learning alone.

    With `takes_function`, Python may give a function in place of its name.
    """

    kind: type
    default: Any = None
    help: str = ""
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    loops: tuple[str, ...] = ("replay", "rollouts", "dataset")
    needs: str = ""
    neutral: bool = False
    takes_function: bool = False

    def check(self, name: str, value: object) -> None:
        if self.minimum is not None:
            check_count(name, value, self.minimum)
        elif not fits(self.kind, value) and not (self.takes_function and is_object(value)):
            part = "the name of a part (for a function, call the recipe in frl.agents)"
            wanted = part if self.choices and self.default is None else KINDS[self.kind][0]
            raise InputError(f"{name} must be {wanted}, got {value!r}")


def is_object(value: object) -> bool:
    """Whether it is a function, or an environment, which no file can hold."""
    return callable(value) or hasattr(value, "observation_space")


def fits(kind: type, value: Any) -> bool:
    if not isinstance(value, KINDS[kind][1]):
        return False
    if kind is dict:
        return _is_json(value) and all(isinstance(name, str) for name in value)
    return kind not in (list, tuple) or all(fits(int if kind is list else str, x) for x in value)


def as_json(value: object) -> Any:
    """The value as it will be read back from a file, so that a resumed run sees the same."""
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else dict(x)))


def _is_json(value: object) -> bool:
    try:
        as_json(value)
    except (TypeError, ValueError):
        return False
    return True


def label(value: object) -> str:
    """A value as it is typed after its flag."""
    if isinstance(value, Mapping):
        return " ".join(f"{name}={x}" for name, x in sorted(value.items()))
    return " ".join(map(label, value)) if isinstance(value, list | tuple) else str(value)
