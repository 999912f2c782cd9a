"""`Boards`: a copy of the logs for TensorBoard, with one run per member."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from functional_rl.errors import InputError
from functional_rl.run.members import Member


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("logging to TensorBoard needs the tensorboard extra: pip install '.[tensorboard]'")


class Boards:
    """The first `add` opens the files, and hides what an interrupted run logged from that step on."""

    def __init__(self, out: Path, members: Sequence[Member]) -> None:
        check_installed()
        self._folders = [out / "tensorboard" / f"member-{member.number}" for member in members]
        self._writers: list[Any] = []

    def add(self, group: str, step: int, columns: Mapping[str, Sequence[Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writers = self._writers or [SummaryWriter(str(x), purge_step=step) for x in self._folders]  # type: ignore[no-untyped-call]
        for name, values in columns.items():
            for writer, value in zip(self._writers, values, strict=True):
                if value != "":
                    writer.add_scalar(f"{group}/{name}", float(value), step)

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
