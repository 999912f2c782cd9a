"""The files that a report writes, each marked so that a later report replaces no other file."""

import hashlib
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array

IMAGES, SCORES = (".png", ".svg", ".pdf"), (".npz",)
# A seal goes before the last of these, where it moves nothing that the file refers to by position.
_ENDINGS = {".png": b"\0\0\0\0IEND", ".svg": b"</svg>", ".pdf": b"startxref"}


def check_destination(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a file that could not be written, or is not as an earlier report left it."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not _is_free(path):
        kind = "scores" if path.suffix.lower() in SCORES else "plot, or was edited since"
        raise InputError(f"{path} exists and is not a report's {kind}; remove it, or choose another name")


def default_plot(folder: Path) -> Path:
    """report.png or, where that is some other picture, report-2.png and so on."""
    names = itertools.chain(["report.png"], (f"report-{n}.png" for n in itertools.count(2)))
    return next(folder / name for name in names if _is_free(folder / name))


def sealed(image: bytes, suffix: str) -> bytes:
    """The image with its own checksum in a comment.

    A plain mark would not do: it survives in an edited figure, and in a paper that includes the figure.
    """
    place = image.rindex(_ENDINGS[suffix.lower()])
    return image[:place] + _seal(image, suffix.lower()) + image[place:]


def archived(scores: Mapping[str, Array], tasks: Sequence[str]) -> bytes:
    """The content of an .npz file with one array for each label."""
    if not scores:
        raise InputError("there are no scores to save: no label has runs on every task")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        # In the comment, so that every array in the file is a score matrix.
        archive.comment = json.dumps({"tasks": tasks}).encode()
        for label, matrix in scores.items():
            with archive.open(f"{label}.npy", "w") as entry:
                np.save(entry, matrix)
    return file.getvalue()


def _seal(image: bytes, suffix: str) -> bytes:
    text = b"functional-rl report " + hashlib.sha256(image).hexdigest().encode()
    if suffix == ".png":
        chunk = b"tEXtComment\0" + text
        return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return b"<!-- " + text + b" -->\n" if suffix == ".svg" else b"% " + text + b"\n"


def _is_free(path: Path) -> bool:
    if not path.is_file():
        return not path.exists() and not path.is_symlink()
    suffix = path.suffix.lower()
    return _holds_scores(path) if suffix in SCORES else _is_sealed(path.read_bytes(), suffix)


def _is_sealed(content: bytes, suffix: str) -> bool:
    end = content.rfind(_ENDINGS[suffix])
    start = end - len(_seal(b"", suffix))
    return start >= 0 and content[start:end] == _seal(content[:start] + content[end:], suffix)


def _holds_scores(path: Path) -> bool:
    """Data sets are .npz files too, and must not be overwritten."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.startswith(b'{"tasks":')
    except zipfile.BadZipFile:
        return False
