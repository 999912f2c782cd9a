"""The numbers that environments report in `info` at the end of an episode."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functional_rl.errors import InputError

SUCCESS = "is_success"


def numbers(keys: Sequence[str], info: Mapping[str, Any]) -> list[float]:
    """Each key's value, or NaN for an absent one. The first is `is_success`, which is false if absent."""
    found = [0.0]
    if SUCCESS in info:
        with contextlib.suppress(TypeError, ValueError):  # Nobody asked for it, so it must not stop a run.
            found[0] = np.asarray(info[SUCCESS], float).item()
    for key in keys[1:]:
        try:
            found.append(np.asarray(info.get(key, np.nan), float).item())
        except (TypeError, ValueError):
            raise InputError(
                f"info[{key!r}] must be one number to be logged, got {info[key]!r:.80}"
            ) from None
    return found


def totals(values: Any) -> Any:
    """From [..., episodes, keys], the sums and the counts of what is not NaN, [2, ..., keys]."""
    return np.array([np.nansum(values, -2), (~np.isnan(values)).sum(-2)])


def columns(keys: Sequence[str], has_success: bool, sums: Any, counts: Any) -> dict[str, list[Any]]:
    """Each member's mean of the keys to log, from [P, keys]. A mean of nothing is an empty cell."""
    means = [
        [f"{x / n:.7g}" if n else "" for x, n in zip(*own, strict=True)]
        for own in zip(sums.T, counts.T, strict=True)
    ]
    return {key: own for key, own in zip(keys, means, strict=True) if key != SUCCESS or has_success}
