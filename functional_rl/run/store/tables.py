"""How a run's CSV files are written."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from functional_rl import checkpoint

T = TypeVar("T")
_NUMBER = re.compile(r"[+-]?(\d*\.?\d+(e[+-]?\d+)?|inf)")


def as_text(row: Mapping[str, object]) -> dict[str, object]:
    """The row, with an apostrophe before each name or cell that a spreadsheet would run as a formula."""

    def cell(value: T) -> T | str:
        is_formula = (
            isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) and not _NUMBER.fullmatch(value)
        )
        return f"'{value}" if is_formula else value

    return {cell(name): cell(value) for name, value in row.items()}


def append_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Add rows. A column that the file lacks goes after the others, and is empty in the earlier rows."""
    rows, header = [as_text(row) for row in rows], []
    if path.exists():
        with path.open("rb") as file:
            header = _header(file.readline())
    added = [name for name in rows[0] if name not in header]
    if header and added:
        checkpoint.write_atomically(path, _widened(path.read_bytes(), added))
    with checkpoint.naming_errors(path), path.open("a", newline="", encoding="utf-8") as text:
        writer = csv.DictWriter(text, [*header, *added], lineterminator="\n")
        if not header:
            writer.writeheader()
        writer.writerows(rows)


def continues(content: bytes, earlier: bytes) -> bool:
    """Whether `append_rows` can have made the content from the earlier one."""
    added = _header(content)[len(_header(earlier)) :]
    return content.startswith(_widened(earlier, added) if added and earlier else earlier)


def _header(content: bytes) -> list[str]:
    return next(csv.reader([content.partition(b"\n")[0].decode("utf-8-sig", "replace").rstrip("\r")]))


def _widened(content: bytes, names: Sequence[str]) -> bytes:
    header, *rows = content.splitlines()
    csv.writer(added := io.StringIO(), lineterminator="").writerow(["", *names])
    return b"".join(
        [header + added.getvalue().encode() + b"\n", *(row + b"," * len(names) + b"\n" for row in rows)]
    )
