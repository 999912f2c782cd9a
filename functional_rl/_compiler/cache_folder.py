"""Chooses the cache's folder. Code is loaded from it, so no other user may be able to write there."""

import atexit
import functools
import getpass
import grp
import os
import pwd
import re
import shutil
import stat
import tempfile
import warnings
from pathlib import Path

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def chosen() -> Path:
    """The folder that the variable names, else the user's cache folder, else a new one for this process.

    Raises `OSError` if a folder that was asked for cannot be made.
    """
    asked = os.environ.get(VARIABLE)
    # Importing Torch's compiler sets the variable to its own default, in the shared temporary folder.
    if asked and Path(asked).absolute() != _inductors_default() and (folder := _private(Path(asked))):
        return folder
    base = os.environ.get("XDG_CACHE_HOME", "")
    try:
        folder = _private(Path(base) if os.path.isabs(base) else Path.home() / ".cache")
    except (OSError, RuntimeError) as error:
        warnings.warn(f"jit cannot keep compiled code for later runs ({error}); set {VARIABLE}", stacklevel=1)
        folder = None
    return folder or _temporary()


def _inductors_default() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)).absolute()


def _private(parent: Path) -> Path | None:
    """Our folder within the parent, unless another user could change it or a folder on the way to it."""
    folder = (parent / "functional_rl").resolve()
    for each in [*reversed(folder.parents), folder]:
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)
        if not _is_safe(each.stat(), is_parent=each != folder):
            warnings.warn(
                f"jit does not keep compiled code in {parent}, since another user can write to {each}; "
                f"point {VARIABLE} at a folder of your own",
                stacklevel=1,
            )
            return None
    return folder


def _is_safe(folder: os.stat_result, *, is_parent: bool) -> bool:
    if folder.st_uid != os.getuid() and not (is_parent and folder.st_uid == 0):
        return False
    # In a sticky folder such as /tmp, only its owner can replace what we have made.
    if is_parent and folder.st_mode & stat.S_ISVTX:
        return True
    return not folder.st_mode & stat.S_IWOTH and (
        not folder.st_mode & stat.S_IWGRP or _is_own_group(folder.st_gid)
    )


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and let that group write to new folders."""
    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


@functools.cache
def _temporary() -> Path:
    folder, process = Path(tempfile.mkdtemp(prefix="functional_rl-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return folder
