"""What environments report in `info` at the end of an episode: numbers, and the last observation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array
from functional_rl.tree import Tree

SUCCESS = "is_success"
FINAL_OBS = ("final_obs", "final_observation")
FINAL_INFO = "final_info"
# Nobody asked for `is_success`, so one that is no number must not stop a run. It leaves its cell empty.
NO_NUMBER = np.inf


def numbers(keys: Sequence[str], info: Mapping[str, object]) -> list[float]:
    """Each key's value, or NaN for an absent one. The first is `is_success`, which is false if absent."""
    found = [_success(info.get(SUCCESS))]
    for key in keys[1:]:
        try:
            found.append(np.asarray(info.get(key, np.nan), float).item())
        except (TypeError, ValueError):
            raise InputError(
                f"info[{key!r}] must be one number to be logged, got {info[key]!r:.80}"
            ) from None
    return found


def _success(value: object) -> float:
    try:
        number: float = 0.0 if value is None else np.asarray(value, float).item()
    except (TypeError, ValueError):
        return NO_NUMBER
    return number if np.isfinite(number) else NO_NUMBER


def of_one(info: Tree, index: int, keys: Sequence[str]) -> Mapping[str, Tree]:
    """What one environment of a vector gave, from a dict of arrays or a list of dicts."""
    if not isinstance(info, Mapping):
        return (None if info is None else info[index]) or {}
    # `_KEY` says which of the environments gave `KEY`.
    given = (key for key in keys if info.get(key) is not None)
    return {key: _row(info[key], index) for key in given if f"_{key}" not in info or info[f"_{key}"][index]}


def _row(value: Any, index: int) -> Tree:
    if isinstance(value, Mapping):
        return {name: _row(x, index) for name, x in value.items()}
    # What is no column, such as a mean over the environments, counts for each of them.
    return value[index] if isinstance(value, list | tuple) or np.ndim(value) else value


def before_reset(info: Tree, index: int, keys: Sequence[str]) -> Mapping[str, Any]:
    """The same for the last step of an episode, where the vector has reset that environment since."""
    if isinstance(info, Mapping):
        return of_one(info.get(FINAL_INFO, info), index, keys)
    own = of_one(info, index, keys)
    return own.get(FINAL_INFO, own) or {}


def final_obs(info: Tree, index: int) -> Tree:
    """That episode's last observation, or None if it is lost."""
    given = of_one(info, index, FINAL_OBS)
    return next((given[name] for name in FINAL_OBS if given.get(name) is not None), None)


def mentions_success(info: Tree) -> bool:
    if isinstance(info, Mapping):
        return SUCCESS in info or (FINAL_INFO in info and mentions_success(info[FINAL_INFO]))
    return info is not None and any(map(mentions_success, info))


def totals(values: Array) -> Array:
    """From [..., episodes, keys], the sums and the counts of what is not NaN, [2, ..., keys]."""
    return np.array([np.nansum(values, -2), (~np.isnan(values)).sum(-2)])


def columns(keys: Sequence[str], has_success: bool, sums: Array, counts: Array) -> dict[str, list[str]]:
    """Each member's mean of the keys to log, from [P, keys]. A mean of nothing is an empty cell."""
    counts = np.where(np.isinf(sums) & (np.array(keys) == SUCCESS), 0, counts)
    means = [
        [f"{x / n:.7g}" if n else "" for x, n in zip(*own, strict=True)]
        for own in zip(sums.T, counts.T, strict=True)
    ]
    return {key: own for key, own in zip(keys, means, strict=True) if key != SUCCESS or has_success}
