"""A run's folder: the names of its files, its lock, and how its JSON files are kept."""

import contextlib
import json
import shlex
import shutil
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
BEST, DIVERGED, SOURCE, BOARDS = "best.safetensors", "diverged.json", "recipe.txt", "tensorboard"
EVALUATIONS, METRICS, LINEAGE = LOGS = "eval.csv", "metrics.csv", "lineage.csv"
_LARGEST_JSON_BYTES = 1 << 30


def _written(folder: Path) -> list[Path]:
    """What a run or a sweep would write there, and is there already."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output folder {folder} is a file")
    patterns = (DESCRIPTION, SWEEP, STATE, BEST, DIVERGED, SOURCE, CHECKPOINT, *LOGS, "replay-*-step-*.npz")
    return [path for pattern in patterns for path in folder.glob(pattern)]


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    taken = ", ".join(path.name for path in _written(folder))
    if taken:
        raise InputError(
            f"{folder} already holds a run ({taken}); resume it, or choose another output folder"
        )


def check_replaceable(folder: Path) -> None:
    """Refuse a folder with files that only have the names of a run's, and any part of a sweep."""
    taken, path = _written(folder), folder / DESCRIPTION
    if (folder / SWEEP).exists() or (taken and (folder.resolve().parent / SWEEP).exists()):
        raise InputError(f"{folder} belongs to a sweep, and overwrite replaces only a run")
    if taken and not (path.is_file() and {"members", "options"} <= read_json(path).keys()):
        raise InputError(
            f"{folder} holds {taken[0].name} but is no run's folder, so overwrite leaves it alone"
        )


def remove_run(folder: Path, dataset: str | None, init_from: str) -> None:
    """Remove a run's own files, unless the new run starts from them. Other files stay."""
    check_replaceable(folder)
    taken = _written(folder)
    if init_from and Path(init_from) == folder.resolve():
        raise InputError(
            f"overwrite would remove the run in {folder} that init_from names; choose another folder"
        )
    if dataset and Path(dataset).resolve() in [path.resolve() for path in taken]:
        raise InputError(f"overwrite would remove the data set {dataset}; move it out of the folder first")
    boards = list(folder.glob(f"{BOARDS}/member-*")) if taken else []
    # The description goes last, so that a folder that is left half empty is still known as a run's.
    for path in reversed(taken + boards):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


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
