"""`Field`: one named value of a run. Flags, files, help and the manual's tables are all made from fields."""

import numbers
from typing import Any, NamedTuple

from functional_rl.errors import InputError, check_count

# Each kind of value: what it is called, and the Python types that it may have.
KINDS: dict[type, tuple[str, Any]] = {
    int: ("a whole number", numbers.Integral),
    float: ("a number", numbers.Real),
    bool: ("true or false", bool),
    str: ("text", str),
    list: ("a list of whole numbers", list | tuple),
}


class Field(NamedTuple):
    """It applies to agents that learn from `loops`, once `needs` is on. `neutral` leaves learning alone."""

    kind: type
    default: Any = None
    help: str = ""
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    loops: tuple[str, ...] = ("replay", "rollouts", "dataset")
    needs: str = ""
    neutral: bool = False

    def check(self, name: str, value: Any) -> None:
        if self.minimum is not None:
            check_count(name, value, self.minimum)
        elif not fits(self.kind, value):
            part = "the name of a part (for a function, call the recipe in frl.agents)"
            raise InputError(f"{name} must be {part if self.choices else KINDS[self.kind][0]}, got {value!r}")


def fits(kind: type, value: Any) -> bool:
    return isinstance(value, KINDS[kind][1]) and (kind is not list or all(fits(int, x) for x in value))
