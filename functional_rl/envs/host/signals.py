"""Reads signals: the numbers, such as a cost, that environments report in `info` at every step."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl.envs.host import infos
from functional_rl.envs.host.buffers import Array

# The attribute of an error that says which environment it is about, by its flat position.
POSITION = "about_the_environment_at"
_LARGEST = float(np.finfo(np.float32).max)


class Signals:
    """A signal that a step lacks is an error, or NaN if they `may_lack`."""

    def __init__(self, names: Sequence[str], *, may_lack: bool) -> None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise InputError(f"signals must be a sequence of names, such as ('cost',), got {names!r}")
        self.names, self._may_lack = tuple(dict.fromkeys(names)), may_lack

    def __len__(self) -> int:
        return len(self.names)

    def of_step(self, info: object) -> list[float]:
        """From the `info` of one environment."""
        given = info if isinstance(info, Mapping) else {}
        return [self._checked(name, given.get(name), "info") for name in self.names]

    def of_vector(self, info: object, span: range, was_reset: Array, is_filler: Array) -> Array:
        """[environments, signals], from a dict of arrays or a list of dicts.

        Where an environment `was_reset` within the step, its `info` may describe the next episode already.
        """
        found = np.zeros((len(span), len(self.names)), np.float32)
        final = info.get(infos.FINAL_INFO, info) if isinstance(info, Mapping) else info
        for column, name in enumerate(self.names):
            values = _column(info, name, len(span))
            if was_reset.any():
                values = np.where(was_reset, _column(final, name, len(span)), values)
            values = np.where(is_filler, 0.0, values)
            # What could not be read as a column of finite numbers is read, or refused, row by row.
            for row in np.flatnonzero(~(abs(values) <= _LARGEST)).tolist():
                read = infos.before_reset if was_reset[row] else infos.of_one
                place = infos.FINAL_INFO if was_reset[row] and final is not info else "info"
                try:
                    values[row] = self._checked(name, read(info, row, [name]).get(name), place)
                except InputError as error:
                    vars(error)[POSITION] = span[row]
                    raise
            found[:, column] = values
        return found

    def _checked(self, name: str, value: object, place: str) -> float:
        if isinstance(value, float | int) and abs(value) <= _LARGEST:
            return value
        if value is None and self._may_lack:
            return np.nan
        if value is None:
            raise InputError(
                f"the signal {name!r} is missing: the environment must give {place}[{name!r}] at every "
                "step, also where it is 0"
            )
        numbers = _numbers(value)
        if numbers.size != 1 or not abs(numbers.item()) <= _LARGEST:
            raise InputError(f"the signal {place}[{name!r}] must be one finite number, got {value!r:.80}")
        return float(numbers.item())

    def keep_fractions_in(self, vector: object) -> None:
        """Gymnasium gives a column the type of its first value, so after a cost of 0, 0.5 would become 0."""
        inner = getattr(vector, "unwrapped", None)
        if not self.names or not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            return
        add_info = inner._add_info

        def add_floats(columns: dict[str, object], own: dict[str, object], row: int) -> dict[str, object]:
            numbers = {name: _numbers(own.get(name)) for name in self.names}
            return add_info(columns, own | {n: x.item() for n, x in numbers.items() if x.size == 1}, row)

        vars(inner)["_add_info"] = add_floats


def _numbers(value: object) -> Array:
    """As flat float64, and empty if it holds anything but real numbers."""
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(float).ravel()
    return np.empty(0)


def _column(info: object, name: str, count: int) -> Array:
    """A number for each environment, and NaN for any whose number is not in a plain column."""
    if not isinstance(info, Mapping) or info.get(name) is None:
        return np.full(count, np.nan)
    given = info[name]
    has_rows = isinstance(given, list | tuple) or np.ndim(given) > 0
    if (len(given) if has_rows else 1) != count:
        raise InputError(
            f"the signal {name!r} must have one number for each of the {count} environments, "
            f"got {given!r:.80}"
        )
    values = _numbers(given)
    if values.size != count:
        return np.full(count, np.nan)
    # `_NAME` says which of the environments gave `NAME`.
    return np.where(_numbers(info[f"_{name}"]) != 0, values, np.nan) if f"_{name}" in info else values
