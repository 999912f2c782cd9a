"""`Infos`: the numbers that environments report in `info` at the end of an episode."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functional_rl.errors import InputError

SUCCESS = "is_success"


class Infos:
    """`latest[member, index]` holds each of `keys` for the episode that ended last, or NaN for an absent one.

    The first key is `is_success`, which is false if absent. `has_success` says whether any step had it.
    """

    def __init__(self, keys: Sequence[str], shape: tuple[int, int]) -> None:
        self.keys, self.has_success = list(dict.fromkeys([SUCCESS, *keys])), SUCCESS in keys
        self.latest = np.full((*shape, len(self.keys)), np.nan)

    def note(self, at: tuple[int, int], info: Mapping[str, Any]) -> None:
        self.latest[at] = np.nan
        self.latest[at][0] = 0
        with contextlib.suppress(TypeError, ValueError):  # Nobody asked for it, so it must not stop a run.
            self.latest[at][0] = np.asarray(info.get(SUCCESS, 0), float).item()
        for column, key in enumerate(self.keys[1:], 1):
            try:
                self.latest[at][column] = np.asarray(info.get(key, np.nan), float).item()
            except (TypeError, ValueError):
                raise InputError(
                    f"info[{key!r}] must be one number to be logged, got {info[key]!r:.80}"
                ) from None

    def note_batch(self, member: int, ended: Any, info: Mapping[str, Any]) -> None:
        """For a vector environment, where `info["_KEY"]` says which of the environments gave `KEY`."""
        for index in np.flatnonzero(ended):
            given = [key for key in self.keys if key in info and info.get(f"_{key}", ended)[index]]
            self.note((member, int(index)), {key: info[key][index] for key in given})

    def columns(self, sums: Any, counts: Any) -> dict[str, list[Any]]:
        """Each member's mean of the keys to log, from [P, keys]. A mean of nothing is an empty cell."""
        means = [
            [f"{x / n:.7g}" if n else "" for x, n in zip(*own, strict=True)]
            for own in zip(sums.T, counts.T, strict=True)
        ]
        return {
            key: own for key, own in zip(self.keys, means, strict=True) if key != SUCCESS or self.has_success
        }


def totals(values: Any) -> Any:
    """From [..., episodes, keys], the sums and the counts of what is not NaN, [2, ..., keys]."""
    return np.array([np.nansum(values, -2), (~np.isnan(values)).sum(-2)])
