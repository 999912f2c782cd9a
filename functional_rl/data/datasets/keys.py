"""Which keys of a data set are read, and what each of them means."""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Sequence

from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from functional_rl.tree import Tree

REQUIRED = ("observations", "actions", "rewards", "terminals")
NOTES, SIGNALS = "functional_rl", "signals"
OBSERVED = ("observations", "next_observations")
_OWN = (*REQUIRED, "next_observations", "timeouts", "episode_terminals", "discrete_action", NOTES)
# Columns that mark an episode's last row, its first row, or all rows but its last.
ENDS, STARTS, GOES_ON = "ends", "starts", "goes on"
# The names that other libraries use, in lower case and without separators.
_OTHER_NAMES = {
    "next_observations": r"(next|new)ob(s|servations?)?|ob(s|servations?)(next|2|tp1)",
    "timeouts": r"(is)?(timeouts?|timedout|truncs?|truncat(ions?|eds?))|timelimittruncated",
    "terminals": r"(is)?termina(ls?|tions?|teds?)",
    ENDS: r"(is)?dones?(float)?|islast|(episode)?ends|episode(end|dones?|terminals?)",
    STARTS: r"isfirst|firsts|episodestarts?",
    GOES_ON: r"masks|discounts?|notdones?",
}
_reads_other_names = contextvars.ContextVar("reads_other_names", default=True)


@contextlib.contextmanager
def without_other_names() -> Iterator[None]:
    """Inside, a file gives the rows that runs of formats 1 and 2 were trained on."""
    token = _reads_other_names.set(False)
    try:
        yield
    finally:
        _reads_other_names.reset(token)


def meanings(names: Sequence[object]) -> dict[str, str]:
    """What each key that is read stands for. `names` may be paths, such as `observations/image`."""
    plain = {key: re.sub(r"[\W_]", "", key.lower()) for key in (str(x).split("/")[0] for x in names)}
    if not _reads_other_names.get():
        return {key: key for key in plain if key in _OWN}
    # Beside a column of states, the next states are not the next observations.
    has_states = not {"state", "states"}.isdisjoint(plain.values())
    found = {}
    for key, word in plain.items():
        if key in _OWN:
            found[key] = key
        elif word in ("nextstate", "nextstates") and not has_states and "next_observations" not in plain:
            found[key] = "next_observations"
        else:
            for meaning, form in _OTHER_NAMES.items():
                if re.fullmatch(form, word):
                    found[key] = meaning
    return found


def escaped(name: str) -> str:
    """As one part of a path."""
    return name.replace("%", "%25").replace("/", "%2F")


def is_named(path: Sequence[str], space: Space[object] | None) -> bool:
    """Whether the space keeps what lies at this path within an observation."""
    if not path or not isinstance(space, Dict):
        return True
    return path[0] in space.spaces and is_named(path[1:], space[path[0]])


def named_entries(column: Tree, space: Space[object] | None) -> Tree:
    """A column of observations without the entries that the space leaves out."""
    if isinstance(space, Dict) and isinstance(column, dict):
        return {name: named_entries(x, space[name]) for name, x in column.items() if name in space.spaces}
    if isinstance(space, Tuple) and isinstance(column, tuple):
        # Parts have no names, so only text can be known to be what was left out.
        parts = column if len(column) == len(space) else tuple(x for x in column if not _is_text(x))
        return tuple(map(named_entries, parts, space)) if len(parts) == len(space) else column
    return column


def _is_text(part: object) -> bool:
    if isinstance(part, list):
        return all(isinstance(x, str) for x in part)
    return getattr(getattr(part, "dtype", None), "kind", "f") in "OSU"
