"""Works out where a data set's episodes end, and how."""

import numpy as np

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.data.datasets import columns as checks
from functional_rl.data.datasets import keys
from functional_rl.data.datasets.columns import Array
from functional_rl.data.datasets.files import Columns

_UNKNOWN = (
    "it does not say where an episode was cut off by a time limit, so rows could lead from one episode's end "
    "to the next one's start. Add a column timeouts or next_observations. If every episode but the last ends "
    "at one of the terminals, say so with ends_at_terminals (--ends-at-terminals)"
)


def endings(columns: Columns, ends_at_terminals: bool) -> tuple[Array, Array]:
    """Where an episode terminated, and where one was cut off."""
    terminated = checks.flags("terminals", columns["terminals"])
    truncated = _stated_time_outs(columns, terminated)
    is_stated = truncated is not None
    if truncated is None:
        truncated = jumps_in(columns) & ~terminated
    for key, ends in _other_ends(columns).items():
        advice = f"; remove {key} if it does not mark the ends of episodes"
        _refuse(terminated & ~ends, f"terminals ends an episode, but {key} says that it goes on{advice}")
        cuts = ends & ~terminated
        if is_stated:
            _refuse(
                cuts & ~truncated, f"{key} ends an episode, but neither terminals nor timeouts does{advice}"
            )
        truncated |= cuts
    # A column such as dones that only repeats the terminals says nothing of time limits.
    is_known = is_stated or "next_observations" in columns or truncated[:-1].any() or terminated[:-1].all()
    if not is_known and not ends_at_terminals:
        raise InputError(_UNKNOWN)
    truncated[-1] |= not terminated[-1]
    return terminated, truncated


def _stated_time_outs(columns: Columns, terminated: Array) -> Array | None:
    timeouts = checks.flags("timeouts", columns["timeouts"]) if "timeouts" in columns else None
    if "episode_terminals" not in columns:
        return timeouts
    ends = checks.flags("episode_terminals", columns["episode_terminals"])
    truncated = np.zeros_like(terminated) if timeouts is None else timeouts
    for key, flag in (("terminals", terminated), ("timeouts", truncated)):
        checks.refuse(key, flag, flag & ~ends, "but episode_terminals says that the episode goes on")
    unexplained = ends & ~terminated & ~truncated
    if timeouts is not None:
        checks.refuse("episode_terminals", ends, unexplained, "but neither terminals nor timeouts is set")
    return truncated | unexplained


def jumps_in(columns: Columns) -> Array:
    """Where a row's next observation is not the observation of the next row."""
    jumps = np.zeros(len(columns["rewards"]), bool)
    if "next_observations" in columns:
        for obs, next_obs in zip(*(tree.leaves(columns[key]) for key in keys.OBSERVED), strict=True):
            jumps[:-1] |= (obs[1:] != next_obs[:-1]).any(tuple(range(1, obs.ndim)))
    return jumps


def _other_ends(columns: Columns) -> dict[str, Array]:
    """The last rows of episodes, by each column such as `dones` that does not say how they ended."""
    found = {}
    for key, meaning in keys.meanings(list(columns)).items():
        if meaning == keys.GOES_ON:
            found[key] = checks.shaped(key, columns[key], ()) == 0
        elif meaning in (keys.ENDS, keys.STARTS):
            found[key] = np.roll(checks.flags(key, columns[key]), -1 if meaning == keys.STARTS else 0)
    return found


def _refuse(bad: Array, why: str) -> None:
    # The last row ends its episode whatever is said.
    if bad[:-1].any():
        raise InputError(f"in row {bad.argmax()}, {why}")
