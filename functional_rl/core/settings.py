"""Numeric settings: how a part declares them, and how they become tensors in the state."""

import difflib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from functional_rl._base.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Setting:
    """A number that each member may have its own value of, with its closed range.

    A value above `suspicious_above` is accepted with a warning that quotes `help`.
    """

    default: float
    low: float = 0.0
    high: float = math.inf
    help: str = ""
    suspicious_above: float = math.inf


class Declared(NamedTuple):
    settings: Mapping[str, Setting]
    metrics: tuple[str, ...]


def declare(*parts: object, metrics: Iterable[str] = (), **settings: Setting) -> Callable[[F], F]:
    """Decorate a function with the settings it reads and the metrics it writes.

    `parts` are the functions that it calls; their declarations carry over. An agent built from the
    function then accepts these settings in `init` and keeps them in `state.settings`.

    >>> @declare(bonus=Setting(0.1, help="added to every reward"))
    ... def rewarded(state, batch):
    ...     return batch.reward + state.settings["bonus"]
    """
    for name, setting in settings.items():
        if not isinstance(setting, Setting):
            raise InputError(f"declare takes settings such as {name}=frl.Setting(0.1), got {setting!r}")
    metrics = (metrics,) if isinstance(metrics, str) else metrics
    inner = declared(*parts)
    own = Declared({**inner.settings, **settings}, (*inner.metrics, *metrics))

    def decorate(fn: F) -> F:
        fn.declared = own  # type: ignore[attr-defined]
        return fn

    return decorate


def declared(*parts: object) -> Declared:
    """Merge what the parts declare. An undecorated function declares nothing."""
    found = [part.declared for part in map(_unwrapped, parts) if hasattr(part, "declared")]
    merged: dict[str, Setting] = {}
    for name, new in (item for part in found for item in part.settings.items()):
        old, merged[name] = merged.get(name, new), new
        if (old.default, old.low, old.high) != (new.default, new.low, new.high):
            was, now = (f"{x.default:g} in [{x.low:g}, {x.high:g}]" for x in (old, new))
            raise InputError(
                f"two parts declare the setting {name}, as {was} and as {now}, but an agent keeps one value "
                "under a name. Rename one or, if they are to share the value, declare them alike"
            )
    return Declared(merged, tuple(dict.fromkeys(name for part in found for name in part.metrics)))


def _unwrapped(part: object) -> object:
    while isinstance(part, functools.partial) and not hasattr(part, "declared"):
        part = part.func
    return part


def check_names(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse an unknown name, and suggest the nearest."""
    names = sorted(known)
    for name in given:
        if name not in names:
            hint = "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1))
            raise InputError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}")


def resolve(known: Mapping[str, Setting], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Check one member's values, fill in the defaults and return float32 scalars."""
    check_names("setting", given, known)
    return {
        name: torch.tensor(
            checked_value(name, setting, given.get(name, setting.default)), dtype=torch.float32
        )
        for name, setting in known.items()
    }


def checked_value(name: str, setting: Setting, given: Any) -> float:
    """Return `given` as a float, if it is one number in the setting's range."""
    try:
        value = float(given)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(
            f"{name} must be one number, got {given!r}; for one value per member use frl.population"
        ) from None
    if not (abs(value) <= torch.finfo(torch.float32).max and setting.low <= value <= setting.high):
        raise InputError(f"{name} must be finite and in [{setting.low:g}, {setting.high:g}], got {value:g}")
    if value > setting.suspicious_above:
        warnings.warn(f"{name}={value:g} is unusually high. {name} is {setting.help}", stacklevel=2)
    return value
