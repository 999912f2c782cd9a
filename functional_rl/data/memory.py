"""Refuses an allocation that cannot fit, before it is made."""

import gc
import shutil
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from functional_rl.errors import InputError


def free_bytes(place: torch.device | Path) -> int:
    """The memory free on a device, or the disk space free in a folder."""
    if isinstance(place, Path):
        return shutil.disk_usage(place).free
    if place.type != "cuda":
        return int(psutil.virtual_memory().available)
    # What a finished run held counts as used until torch's allocator lets go of it.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(place)[0]


def check_fits(what: str, size: int, place: torch.device | Path, advice: str) -> None:
    """Refuse `size` bytes if fewer are free."""
    if size > free_bytes(place):
        # The traces of a finished run may still hold its replay.
        gc.collect()
    if size > (free := free_bytes(place)):
        kind = "disk space" if isinstance(place, Path) else "memory"
        raise InputError(
            f"{what} needs {decimal(size)}, but only {decimal(free)} of {kind} is free on {place}; {advice}"
        )
