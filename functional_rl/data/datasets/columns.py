"""Checks a data set's columns against their spaces and casts them. Errors name the key and the row."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from numpy.typing import NDArray

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.data.datasets.files import Columns
from functional_rl.data.datasets.keys import OBSERVED, SIGNALS
from functional_rl.spaces import bounds_of
from functional_rl.tree import Tree

Array = NDArray[Any]

# Actions this far outside their bounds, relative to the bound's size, were only rounded there.
_ROUNDING = 1e-5


def refuse(key: str, values: Array, bad: Array, why: str) -> None:
    """Name the first entry of `values` that is `bad`, if any is."""
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(f"{key} has {values[at]} in row {at[0]}, {why}")


def check_numbers(columns: Columns) -> None:
    """Refuse columns that are empty, of unequal lengths, or hold anything but finite numbers."""
    for key, column in columns.items():
        if key not in (*OBSERVED, SIGNALS) and not isinstance(column, np.ndarray):
            raise InputError(f"{key} must be one array, got a {type(column).__name__}")
    named = tree.named_leaves(columns)
    for key, values in named.items():
        if values.dtype.kind not in "biuf" or values.ndim == 0:
            raise InputError(f"{key} must be an array of numbers, got {values.dtype} {list(values.shape)}")
    rows = len(columns["rewards"])
    for key, values in named.items():
        if len(values) != rows:
            raise InputError(f"{key} has {len(values)} rows, but rewards has {rows}")
        if values.size == 0:
            raise InputError(f"{key} is empty")
        if values.dtype.kind == "f":
            refuse(key, values, ~(abs(values) <= np.finfo(np.float32).max), "which is not a finite float32")


def infer_observation_space(column: Tree) -> Space[object]:
    """Bytes are pixels, and all else is unbounded float32."""
    if isinstance(column, dict):
        return Dict({name: infer_observation_space(part) for name, part in column.items()})
    if isinstance(column, tuple):
        return Tuple(map(infer_observation_space, column))
    shape = column.shape[1:] or (1,)
    return Box(0, 255, shape, np.uint8) if column.dtype == np.uint8 else Box(-np.inf, np.inf, shape)


def infer_action_space(column: Array, discrete: bool) -> Space[object]:
    """One integer per row is Discrete. Any other entry spans its largest size, or 1, either way."""
    if discrete or (column.dtype.kind != "f" and column.size == len(column)):
        start = min(int(column.min()), 0)
        return Discrete(int(column.max()) - start + 1, start=start)
    bound = np.atleast_1d(np.maximum(abs(column.astype(np.float32)).max(0), 1))
    return Box(-bound, bound)


def shaped(key: str, values: Array, shape: tuple[int, ...], owner: object = "it") -> Array:
    """The column as [rows, *shape]; [rows] and [rows, 1] stand for each other."""
    if values.shape[1:] != shape and {values.shape[1:], shape} != {(), (1,)}:
        raise InputError(f"{key} has rows of shape {list(values.shape[1:])}, but {owner} needs {list(shape)}")
    return values.reshape(len(values), *shape)


def flags(key: str, values: Array) -> Array:
    """A column of 0 and 1 as bool."""
    values = shaped(key, values, ())
    refuse(key, values, (values != 0) & (values != 1), "but a flag is 0 or 1")
    return values.astype(bool)


def fitted(key: str, column: Tree, space: Any) -> Tree:
    """A copy of the column in the shapes of `space`, and in the dtypes that collection gives."""
    if isinstance(space, Dict) and isinstance(column, dict) and set(column) == set(space.spaces):
        return {name: fitted(f"{key}/{name}", column[name], part) for name, part in space.spaces.items()}
    if isinstance(space, Tuple) and isinstance(column, tuple) and len(column) == len(space):
        return tuple(fitted(f"{key}/{index}", column[index], part) for index, part in enumerate(space))
    if isinstance(space, Dict | Tuple) or not isinstance(column, np.ndarray):
        found = list(tree.named_leaves({key.rpartition("/")[2]: column}))
        raise InputError(f"{key} does not have the structure of {space}; found {found}")
    values = shaped(key, column, space.shape, space)
    if space.dtype.kind == "f":
        return values.astype(np.float32, order="C")
    low, high = bounds_of(space)
    if values.dtype.kind == "f":
        refuse(key, values, values % 1 != 0, f"but {space} holds whole numbers")
    refuse(key, values, (values < low) | (values > high), f"outside {space}")
    # torch cannot index the wider unsigned types.
    wide = space.dtype.kind == "u" and space.dtype.itemsize > 1
    return values.astype(np.int64 if wide else space.dtype, order="C")


def fitted_actions(column: Array, space: Space[object], clip: bool = False) -> Array:
    """As `fitted`, and inside the bounds, which observations need not be."""
    actions: Array = fitted("actions", column, space)
    if isinstance(space, Box) and actions.dtype.kind == "f":
        inside = actions.clip(space.low.astype(np.float32), space.high.astype(np.float32))
        if not clip:
            why = f"outside {space}; if the environment clipped them, so can clip_actions (--clip-actions)"
            refuse("actions", actions, abs(actions - inside) > _ROUNDING * (1 + abs(inside)), why)
        return inside
    return actions
