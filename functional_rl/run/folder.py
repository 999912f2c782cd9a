"""A run's folder: its description, its two logs and its trained state."""

import csv
import importlib.metadata
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import functional_rl
from functional_rl.errors import InputError

FORMAT = 1
DESCRIPTION, EVALUATIONS, METRICS, STATE = "run.json", "eval.csv", "metrics.csv", "state.safetensors"
_PACKAGES = ("torch", "torchopt", "optree", "gymnasium", "numpy")


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output folder {folder} is a file")
    if taken := [name for name in (DESCRIPTION, EVALUATIONS, METRICS, STATE) if (folder / name).exists()]:
        raise InputError(f"{folder} already holds a run ({', '.join(taken)}); choose another output folder")


def create(folder: Path, description: Mapping[str, Any]) -> None:
    """Claim the folder by writing the run's description."""
    versions = {
        "functional-rl": functional_rl.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _PACKAGES},
    }
    text = json.dumps({"format": FORMAT, **description, "versions": versions}, indent=2, default=int)
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / DESCRIPTION).open("x", encoding="utf-8") as file:
        file.write(text + "\n")


def append_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows to a CSV file, starting it with a header if it is new."""
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerows(rows)
