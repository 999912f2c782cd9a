"""A run's folder: the names of its files, its lock, and how its JSON files are kept."""

import contextlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from functional_rl import checkpoint
from functional_rl._base.errors import InputError

# What one of the JSON files holds, or an object inside it.
Json = dict[str, Any]

FORMAT = 3
DESCRIPTION, SWEEP, STATE, CHECKPOINT = "run.json", "sweep.json", "state.safetensors", "checkpoint"
BEST, DIVERGED, SOURCE = "best.safetensors", "diverged.json", "recipe.txt"
EVALUATIONS, METRICS, LINEAGE = LOGS = "eval.csv", "metrics.csv", "lineage.csv"
_LARGEST_JSON_BYTES = 1 << 30


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output folder {folder} is a file")
    written = (DESCRIPTION, SWEEP, STATE, BEST, DIVERGED, SOURCE, CHECKPOINT, *LOGS, "replay-*-step-*.npz")
    if taken := [path.name for pattern in written for path in folder.glob(pattern)]:
        raise InputError(
            f"{folder} already holds a run ({', '.join(taken)}); resume it, or choose another output folder"
        )


@contextlib.contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Make the folder, and keep other processes out of it. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise InputError(
            f"another process is running in {folder}. If none is, as after a machine has died on a file "
            f"system without locks, then: rm {shlex.quote(str(folder / '.lock'))}"
        ) from None
    with held:
        yield


def to_json(content: object, **style: Any) -> str:
    """As `json.dumps`, which would refuse an option that was given as a NumPy number."""
    return json.dumps(content, default=lambda number: number.tolist(), **style)


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write an object with the format version, atomically."""
    text = to_json({"format": FORMAT, **content}, indent=2)
    checkpoint.write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> Json:
    """Read an object whose format version this release knows."""
    if not path.is_file():
        raise InputError(f"{path.parent} holds no run: {path.name} is missing")
    if path.stat().st_size > _LARGEST_JSON_BYTES:
        raise InputError(f"{path} is damaged: it is larger than 1 GiB")
    try:
        content: Json = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {version!r}, and this release reads up to format {FORMAT}; "
            "upgrade functional-rl"
        )
    return content


def check_new_file(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a file that could not be written, or would replace another."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}")
    if path.exists():
        raise InputError(f"{path} exists; remove it, or choose another name")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
