"""Refuses an allocation that cannot fit, before it is made."""

import contextlib
import gc
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from functional_rl._base.errors import InputError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# In each version of control groups: the limit, the use, and what starts the names of the file cache's sizes.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Less than this is not worth the look.
SMALL_BYTES = 1 << 26


def free_bytes(place: torch.device | Path) -> int:
    """The memory free on a device, or the disk space free in a folder."""
    if isinstance(place, Path):
        return shutil.disk_usage(place).free
    if place.type != "cuda":
        return max(0, min([psutil.virtual_memory().available, *_quotas()]))
    # What a finished run held counts as used until torch's allocator lets go of it.
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(place)[0]


def _quotas() -> Iterator[int]:
    """What is left of each limit on this process: its address space, and its container's or job's memory."""
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield limit - psutil.Process().memory_info().vms
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _GROUP_FILES:
            limit_file, usage_file, cached = _GROUP_FILES[controllers]
            own = Path(path.lstrip("/"))
            # A group's limit holds for all the groups below it.
            for group in (_GROUPS / controllers / x for x in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):
                    left = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                    facts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    yield left + sum(int(facts.get(f"{cached}{x}_file", 0)) for x in ("active", "inactive"))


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


def check_copies(what: str, count: int, leaves: list[torch.Tensor], advice: str) -> None:
    """Refuse to stack `count` trees like the one with these leaves, which holds each twice for a moment."""
    if (size := 2 * count * sum(x.nbytes for x in leaves)) > SMALL_BYTES and not leaves[0].is_meta:
        check_fits(what, size, leaves[0].device, advice)
