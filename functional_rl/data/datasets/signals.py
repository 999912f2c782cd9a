"""Finds the columns of a data set's signals, such as a cost, under the keys that are usual for them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl._base.memory import check_fits
from functional_rl.data.datasets.keys import SIGNALS, escaped
from functional_rl.tree import Tree


def keys_of(name: str) -> list[str]:
    """Where a signal may be. The first is where a saved data set has it."""
    return [f"{SIGNALS}/{escaped(name)}", f"infos/{name}", name, f"{name}s"]


def read_signals(source: Mapping[str, Tree], names: Sequence[str], suffix: str = "") -> dict[str, Tree]:
    """An array for each name. Each key ends in `suffix`, where a file numbers its episodes so."""
    return {name: _read(source, name, suffix) for name in names}


def _read(source: Mapping[str, Tree], name: str, suffix: str) -> Tree:
    keys = [key + suffix for key in keys_of(name)]
    found = {key: _column(source, key) for key in keys}
    columns = {key: column for key, column in found.items() if column is not None}
    if not columns:
        raise InputError(f"the signal {name!r} is missing; it is read from {', '.join(keys)}")
    (first, column), *others = columns.items()
    differing = [key for key, other in others if not np.array_equal(column.ravel(), other.ravel())]
    if differing and first != keys[0]:
        raise InputError(f"{first} and {differing[0]} differ; give the signal as {keys[0]}")
    return column


def _column(source: Mapping[str, Tree], key: str) -> Tree:
    """Or None. A path is one key in an .npz file, and may be nested in a mapping."""
    if key not in source:
        group, _, rest = key.partition("/")
        inner = source.get(group) if rest else None
        if not isinstance(inner, Mapping):
            return None
        return _column({escaped(str(x)): inner[x] for x in inner} if group == SIGNALS else inner, rest)
    try:
        value = source[key]
        # An HDF5 column is not read yet, and may declare any size.
        check_fits(key, getattr(value, "nbytes", 0), torch.device("cpu"), "use a part of the data set")
        return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} cannot be read as a plain array: {error}") from error
