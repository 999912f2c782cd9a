"""Reads eval.csv, which a run may still be writing, or a spreadsheet may have saved again."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from functional_rl._base.errors import InputError
from functional_rl.run.store import folder

_REQUIRED = ("member", "seed", "step", "return")
UNWRAPPED = "unwrapped_return"
HIGHER_IS_BETTER = ("return", "score", "is_success", "episode_return", UNWRAPPED)
_VALUES = ("return", "score", UNWRAPPED)

# For each step, the return, and perhaps the score and the return before any wrapper.
History = dict[int, dict[str, float]]


def read_evaluations(path: Path, seeds: Mapping[int, int], notes: list[str]) -> dict[int, History]:
    """The history of each member in `seeds`, which maps a member's number to its seed."""
    histories: dict[int, History] = {member: {} for member in seeds}
    for line, row in _rows(path, notes):
        where = f"{path}, line {line}"
        member, seed, step = (_whole(row, name, where) for name in _REQUIRED[:3])
        if seeds.get(member) != seed:
            raise InputError(f"{where}: this run has no member {member} with seed {seed}")
        if step in histories[member]:
            raise InputError(f"{where}: a second row for member {member} at step {step}")
        # The column starts when a wrapper first changes a reward. Until then the two returns were one.
        if row.get(UNWRAPPED) == "":
            row[UNWRAPPED] = row["return"]
        histories[member][step] = {name: _number(row, name, where) for name in _VALUES if name in row}
    return histories


def diverged_for_good(history: History) -> float:
    """The step from which no return is finite. It is infinity for a member whose last return is."""
    last_sound = max((step for step, row in history.items() if math.isfinite(row["return"])), default=-1)
    return min((step for step in history if step > last_sound), default=math.inf)


def read_metric(
    run: Path, name: str, seeds: Mapping[int, int], notes: list[str]
) -> dict[int, History] | None:
    """One column's history, from eval.csv or else metrics.csv. None if neither has the column."""
    for path in (run / folder.EVALUATIONS, run / folder.METRICS):
        if (rows := _rows(path, notes, _REQUIRED[:3])) and name in rows[0][1]:
            histories: dict[int, History] = {member: {} for member in seeds}
            latest: dict[int, float] = {}
            for line, row in rows:
                where = f"{path}, line {line}"
                member, step = (_whole(row, key, where) for key in ("member", "step"))
                if row[name]:
                    latest[member] = _number(row, name, where)
                # In metrics.csv, a cell is empty where no episode has ended since the row before.
                if member in latest and (row[name] or path.name == folder.METRICS):
                    histories.get(member, {})[step] = {name: latest[member]}
            return histories
    return None


def logged_names(run: Path, logs: Sequence[str] = (folder.EVALUATIONS, folder.METRICS)) -> set[str]:
    firsts = [row for name in logs for _, row in _rows(run / name, [], _REQUIRED[:3])[:1]]
    return {name for row in firsts for name in row} - {*_REQUIRED[:3]}


def _rows(
    path: Path, notes: list[str], required: Sequence[str] = _REQUIRED
) -> list[tuple[int, dict[str, str]]]:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        lines = enumerate(csv.reader(io.StringIO(text, newline="")), 1)
        rows = [(i, row) for i, row in lines if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 CSV file: {error}") from None
    if not rows or not ("\n" in text or "\r" in text):
        return []
    header = [name.strip() for name in rows.pop(0)[1]]
    for name in (name for name in header if name and header.count(name) > 1):
        raise InputError(f"{path} has two columns called {name!r}; rename or remove one")
    if missing := [name for name in required if name not in header]:
        for line, _ in (x for x in rows if {*required} <= {name.strip() for name in x[1]}):
            raise InputError(f"{path} has its column names in line {line}; remove what stands above them")
        raise InputError(
            f"{path} has no column {missing[0]!r}; its first is {header[0]!r:.60}. If a spreadsheet saved "
            "it, save it again with commas between cells and points in numbers"
        )
    # A run ends each row with \n alone. Without that, its last cell may be a number cut short.
    unended = rows and not text.endswith("\n") and "\r" not in text
    if unended and (
        len(rows[-1][1]) < len(header) or header[-1] in (*_REQUIRED, *_VALUES) or required != _REQUIRED
    ):
        notes.append(f"{path}: left out the half-written last row.")
        rows.pop()
    for line, row in rows:
        if len(row) != len(header):
            raise InputError(f"{path}, line {line}: {len(row)} cells under {len(header)} columns")
    return [(line, dict(zip(header, row, strict=True))) for line, row in rows]


def _number(row: Mapping[str, str], name: str, where: str) -> float:
    try:
        return float(row[name])
    except ValueError:
        raise InputError(f"{where}: {name} must be a number such as -1234.5, got {row[name]!r}") from None


def _whole(row: Mapping[str, str], name: str, where: str) -> int:
    if row[name].isdecimal():  # A seed may have more digits than a float keeps.
        return int(row[name])
    if not (value := _number(row, name, where)).is_integer():
        raise InputError(f"{where}: {name} must be a whole number, got {row[name]!r}")
    return int(value)
