"""The disk cache. Each entry is a folder that is checked against a list of checksums before it is used."""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import torch

from functional_rl._base.errors import InputError
from functional_rl._compiler import cache_folder

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_CHECKSUMS, _NOTES, _SIZES = "checksums", "notes", "sizes"
# Past this size, the entries that have gone unused for longest are removed until half of it is left.
MOST_BYTES = 512 << 20
# With less, Inductor would print a traceback for each file that it fails to write.
_FEWEST_FREE_BYTES = 4 << 20
_STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}
# The cache's folder, while the environment names one of its entries.
_root_meanwhile: Path | None = None


def unusable(place: object, cause: object) -> InputError:
    return InputError(
        f"jit cannot keep compiled code in {place}: {cause}. Make room there, point TORCHINDUCTOR_CACHE_DIR "
        "at another folder, or run without compiling (--no-jit, or frl.disable_jit() in Python)"
    )


def root() -> Path:
    """The folder of all entries."""
    try:
        folder = _root_meanwhile or cache_folder.chosen()
    except OSError as error:
        raise unusable(error.filename, error.strerror) from None
    return folder


@functools.cache
def package_digest() -> str:
    """Changes with any edit to this package, since its lowerings and patches shape the generated code."""
    folder = Path(__file__).parents[1]
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".cpp", ".h"))
    return _digest(*map(_checksum, files))


@contextlib.contextmanager
def entry(*key: object) -> Iterator[Path]:
    """The folder for the key, which no other process has meanwhile. It is empty unless it is intact."""
    folder = root() / _name(*key)
    checksums = folder / _CHECKSUMS
    try:
        with filelock.FileLock(folder.with_suffix(".lock")):
            is_intact = checksums.is_file() and checksums.read_bytes() == _listing(folder)
            if not is_intact:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(0o700)
                if shutil.disk_usage(folder).free < _FEWEST_FREE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            before = _files(folder)
            yield folder
            if not (after := _files(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                return
            if not is_intact or after != before:
                checksums.write_bytes(_listing(folder))
                _count(folder)
            os.utime(folder)
    except Exception as error:
        if cause := _storage_error(error):
            raise unusable(folder.parent, cause.strerror) from None
        raise


def note(keys: Mapping[str, str]) -> None:
    """Remember the key of the entry that holds each named thing. Both are single words."""
    _append(root() / _NOTES, "".join(f"\n{name} {key}" for name, key in keys.items()))


def noted(names: Iterable[str]) -> dict[str, str]:
    """The latest key for each name that has one. Its entry may since have been removed."""
    notes, keys = _text(root() / _NOTES), {}
    for name in names:
        if (start := notes.rfind(f"\n{name} ")) >= 0:
            keys[name] = notes[start + len(name) + 2 : start + 200].partition("\n")[0]
    return keys


def _text(path: Path) -> str:
    try:
        return path.read_text("ascii", "replace")
    except FileNotFoundError:
        return ""


def _append(path: Path, text: str) -> None:
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text.encode())


def _size(folder: Path) -> int:
    return sum(x.stat().st_blocks * 512 for x in (folder, *folder.rglob("*")))


def _count(new: Path) -> None:
    """Sizes are noted as entries are written, since measuring them all would slow every start."""
    sizes = new.with_name(_SIZES)
    _append(sizes, f" {_size(new)}")
    if sum(map(int, filter(str.isdigit, _text(sizes).split()))) > MOST_BYTES:
        _trim(new.parent)


def _trim(top: Path) -> None:
    entries = {}
    for folder in filter(Path.is_dir, top.iterdir()):
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            entries[folder] = folder.stat().st_mtime, _size(folder)
    total = sum(size for _, size in entries.values())
    for folder in sorted(entries, key=entries.__getitem__) if total > MOST_BYTES else ():
        if total <= MOST_BYTES // 2:
            break
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock := folder.with_suffix(".lock"), 0):
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
            total -= entries.pop(folder)[1]
    kept = {folder.name for folder in entries}
    notes = [x for x in _text(top / _NOTES).splitlines() if _name(x.partition(" ")[2]) in kept]
    for name, text in {_NOTES: "".join(f"\n{x}" for x in notes), _SIZES: str(total)}.items():
        (top / name).unlink(missing_ok=True)
        _append(top / name, text)


def _name(*key: object) -> str:
    return _digest(torch.__version__, torch.version.git_version, *key)


@contextlib.contextmanager
def lent_to_inductor(folder: Path) -> Iterator[None]:
    """Inside the block, Inductor and Triton keep their files in this entry."""
    global _root_meanwhile
    before = {name: os.environ.get(name) for name in _VARIABLES}
    _root_meanwhile = folder.parent
    os.environ.update(zip(_VARIABLES, (str(folder), str(folder / "triton")), strict=True))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        _root_meanwhile = None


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
