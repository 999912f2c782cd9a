"""What a source says beyond its rows, and how a saved file keeps it."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from functional_rl._base.errors import InputError
from functional_rl.tree import Tree


class Notes(NamedTuple):
    """Each field is None where the source does not say."""

    observation_space: Space[object] | None = None
    action_space: Space[object] | None = None
    episode_returns: list[float] | None = None
    reference_scores: tuple[float, float] | None = None
    # Of the rows that `episode_returns` belong to.
    checksum: int | None = None


def checksum(rewards: NDArray[Any], terminated: NDArray[Any], truncated: NDArray[Any]) -> int:
    return zlib.crc32(np.concatenate([rewards, terminated, truncated]).astype("<f4").data)


def encode(notes: Notes) -> NDArray[np.uint8]:
    """JSON as bytes, which both file formats hold without pickling."""
    return np.frombuffer(json.dumps(notes._asdict(), default=_describe).encode(), np.uint8)


def decode(data: NDArray[Any]) -> Notes:
    """The inverse of `encode`."""
    try:
        notes = Notes(**json.loads(data.tobytes()))
        return Notes(_build(notes.observation_space), _build(notes.action_space), *notes[2:])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the notes under the key functional_rl are damaged: {error!r}") from error


def _describe(space: Any) -> dict[str, object]:
    if isinstance(space, Dict | Tuple):
        return {"parts": space.spaces}
    if isinstance(space, Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"counts": space.nvec.tolist(), "start": space.start.tolist(), "dtype": space.dtype.name}
    if isinstance(space, MultiBinary):
        return {"bits": np.asarray(space.n).tolist()}
    return {"bounds": [space.low.tolist(), space.high.tolist()], "dtype": space.dtype.name}


def _build(described: Tree) -> Space[object]:
    if "n" in described:
        return Discrete(described["n"], start=described["start"])
    if "counts" in described:
        return MultiDiscrete(described["counts"], described["dtype"], start=described["start"])
    if "bits" in described:
        return MultiBinary(described["bits"])
    if "bounds" in described:
        low, high = (np.array(bound, described["dtype"]) for bound in described["bounds"])
        return Box(low, high, dtype=low.dtype.type)
    if isinstance(parts := described["parts"], dict):
        return Dict({name: _build(part) for name, part in parts.items()})
    return Tuple(map(_build, parts))
