"""`Boards`: a copy of the logs for TensorBoard, with one run per member."""

import importlib.util
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from functional_rl import checkpoint
from functional_rl._base.errors import InputError
from functional_rl.run.members import Member
from functional_rl.run.store.folder import BOARDS

_PREFIX = "events.out.tfevents."


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("logging to TensorBoard needs the tensorboard extra: pip install tensorboard")


class Boards:
    """The first `add` starts the files, and hides what an interrupted run logged from that step on.

    A file is open only while it is appended to. `SummaryWriter` would hold it, and a thread, for each member.
    """

    def __init__(self, out: Path, members: Sequence[Member]) -> None:
        check_installed()
        self._folders = [out / BOARDS / f"member-{member.number}" for member in members]
        self._files: list[Path] = []

    def add(self, group: str, step: int, columns: Mapping[str, Sequence[float | str]]) -> None:
        """Log one cell of each column for each member. An empty cell is no value."""
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        self._files = self._files or [_next_file(folder) for folder in self._folders]
        when = {"wall_time": time.time(), "step": step}
        opening = [
            event_pb2.Event(**when, file_version="brain.Event:2"),
            event_pb2.Event(**when, session_log={"status": event_pb2.SessionLog.START}),
        ]
        for row, path in enumerate(self._files):
            scalars = [
                {"tag": f"{group}/{name}", "simple_value": float(cells[row])}
                for name, cells in columns.items()
                if cells[row] != ""
            ]
            path.parent.mkdir(parents=True, exist_ok=True)
            with checkpoint.naming_errors(path), path.open("ab") as file:
                events = [] if file.tell() else opening
                for event in (*events, event_pb2.Event(**when, summary={"value": scalars})):
                    RecordWriter(file).write(event.SerializeToString())


def _next_file(folder: Path) -> Path:
    """TensorBoard reads files in the order of their names, so this one must be last whatever the clock."""
    names = (re.match(r"\d+", path.name.removeprefix(_PREFIX)) for path in folder.glob(f"{_PREFIX}*"))
    second = max([int(time.time()), *(int(name[0]) + 1 for name in names if name)])
    return folder / f"{_PREFIX}{second:010d}.functional-rl"
