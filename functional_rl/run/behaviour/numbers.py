"""Fixed numbers to feed to code, and short summaries of what comes out. Stored records depend on both."""

import functools
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from functional_rl import tree
from functional_rl.envs.host.buffers import Array
from functional_rl.tree import Tree

# Primes, so that neither lines up with the rows of a matrix.
_TABLE_SIZE, _FOLDED_SIZE = 100_003, 50_021
_PROJECTIONS = 4


@functools.cache
def _table() -> Array:
    # NumPy has promised never to change this generator's stream.
    return np.random.RandomState(0).uniform(-(3**0.5), 3**0.5, _TABLE_SIZE)


def fixed(count: int, stream: int) -> Array:
    """Numbers of mean 0 and variance 1, the same on every machine."""
    start = stream * 7919 % _TABLE_SIZE
    return (
        _table()[start : start + count]
        if start + count <= _TABLE_SIZE
        else np.resize(np.roll(_table(), -start), count)
    )


def flat(values: Tree) -> Array:
    """The entries of a tree of tensors or arrays. What is not finite counts as 0.

    Very many are folded onto each other, which keeps about the length of any difference.
    """
    leaves = [x.float().numpy(force=True) if isinstance(x, Tensor) else x for x in tree.leaves(values)]
    joined = np.concatenate([np.zeros(0, np.float32), *(np.ravel(x) for x in leaves)])
    whole = len(joined) // _FOLDED_SIZE * _FOLDED_SIZE
    found: Array = joined[whole:].astype(float)
    if whole:
        rest, found = found, joined[:whole].reshape(-1, _FOLDED_SIZE).sum(0, dtype=float)
        found[: len(rest)] += rest
    found[~np.isfinite(found)] = 0
    return found


def length(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum()))


def projection(values: Array, stream: int = 0) -> float:
    """A change of the values moves it by about the length of that change."""
    return float((values * fixed(len(values), stream)).sum())


def summary(values: Array, floor: float = 0.0) -> str:
    """A scale to compare by, and some projections."""
    return to_text([length(values) + floor, *(projection(values, i) for i in range(_PROJECTIONS))])


def to_text(values: Iterable[float]) -> str:
    """On one line, where JSON would take a line for each."""
    return " ".join(f"{x:.9g}" for x in values)


def from_text(text: str) -> Array:
    return np.array(text.split(), float)
