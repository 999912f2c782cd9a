"""The disk cache. Each entry is a folder that is checked against a list of checksums before it is used."""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from functional_rl.errors import InputError

_CHECKSUMS = "checksums"
# With less, Inductor would print a traceback for each file that it fails to write.
_FEWEST_FREE_BYTES = 4 << 20
_STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}


def unusable(place: object, cause: object) -> InputError:
    return InputError(
        f"jit cannot keep compiled code in {place}: {cause}. Make room there, point TORCHINDUCTOR_CACHE_DIR "
        "at another folder, or run without compiling (--no-jit, or frl.disable_jit() in Python)"
    )


def root() -> Path:
    """The folder of all entries, inside Inductor's own cache."""
    try:
        folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path.home() / ".cache", "functional_rl")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(error.filename, error.strerror) from None
    return folder


@functools.cache
def package_digest() -> str:
    """Changes with any edit to this package, since its lowerings and patches shape the generated code."""
    folder = Path(__file__).parents[1]
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".cpp"))
    return _digest(*map(_checksum, files))


@contextlib.contextmanager
def entry(*key: object) -> Iterator[Path]:
    """The folder for the key, which no other process has meanwhile. It is empty unless it is intact."""
    folder = root() / _digest(torch.__version__, torch.version.git_version, *key)
    checksums = folder / _CHECKSUMS
    try:
        with filelock.FileLock(folder.with_suffix(".lock")):
            is_intact = checksums.is_file() and checksums.read_bytes() == _listing(folder)
            if not is_intact:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                if shutil.disk_usage(folder).free < _FEWEST_FREE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            before = _files(folder)
            yield folder
            if not is_intact or _files(folder) != before:
                checksums.write_bytes(_listing(folder))
    except Exception as error:
        if cause := _storage_error(error):
            raise unusable(folder.parent, cause.strerror) from None
        raise


def _storage_error(error: BaseException | None) -> OSError | None:
    """Inductor wraps what it meets in errors of its own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _STORAGE_ERRORS):
        error = None if isinstance(error, InputError) else error.__cause__ or error.__context__
    return error


def _files(folder: Path) -> list[Path]:
    return sorted(
        x for x in folder.rglob("*") if x.is_file() and x.name != _CHECKSUMS and x.suffix != ".lock"
    )


def _listing(folder: Path) -> bytes:
    return "".join(f"{_checksum(x)}  {x.relative_to(folder)}\n" for x in _files(folder)).encode()


def _checksum(path: Path) -> str:
    # In one piece, since a thread would wait for Python's lock after each.
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
