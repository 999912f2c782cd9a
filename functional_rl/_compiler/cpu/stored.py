"""Keeps a tape on disk with its kernels and constants, so that another process need not trace or compile."""

import json
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from functional_rl._compiler import cache
from functional_rl._compiler.cpu import native, tape

_TAPE, _CONSTANTS = "tape.json", "constants.safetensors"
# These choose the compiler, the instructions, or the code that Inductor writes.
_VARIABLES = ("CXX", "ATEN_CPU_CAPABILITY", "TORCHINDUCTOR_")


class Stored(NamedTuple):
    """The tape takes the tensors at the positions `reads`, among some buffers and then the `constants`."""

    tape: tape.Tape
    reads: list[int]
    constants: list[Tensor]
    by_member: bool


def _key(name: object) -> tuple[object, ...]:
    chosen = sorted(
        (n, x) for n, x in os.environ.items() if n.startswith(_VARIABLES) and "CACHE_DIR" not in n
    )
    processor = platform.machine(), sorted(torch.cpu.get_capabilities().items())
    return cache.package_digest(), torch.__file__, platform.libc_ver(), processor, chosen, name


def load(name: object) -> Stored | None:
    with cache.entry(*_key(name)) as folder:
        if not (folder / _TAPE).exists():
            return None
        content = json.loads((folder / _TAPE).read_text())
        constants = safetensors.torch.load((folder / _CONSTANTS).read_bytes())
        libraries = {path.name: native.Library.from_file(path) for path in folder.glob("*.so")}
    player, *words = (
        x if isinstance(x, int) else native.Kernel(libraries[x[0]], x[1], ()) for x in content["words"]
    )
    assert isinstance(player, native.Kernel)
    played = tape.Tape(words, content["sizes"], content["overwritten"], [], player)
    own = [constants[str(i)].clone() for i in range(len(constants))]
    return Stored(played, content["reads"], own, content["by_member"])


def save(name: object, stored: Stored) -> None:
    played, constants = stored.tape, stored.constants
    # A constant with gaps would come back in another layout.
    if not all(x.is_contiguous() and not x.storage_offset() for x in constants):
        return
    words = [played.player, *played.words]
    paths = {x.library.path for x in words if not isinstance(x, int)}
    content = {
        "words": [x if isinstance(x, int) else [_name(x.library.path), x.index] for x in words],
        "sizes": played.sizes,
        "overwritten": played.overwritten,
        "reads": stored.reads,
        "by_member": stored.by_member,
    }
    with cache.entry(*_key(name)) as folder:
        # A library that this process loaded long ago may since have been deleted.
        if not (folder / _TAPE).exists() and all(map(Path.exists, paths)):
            for path in paths:
                shutil.copy(path, folder / _name(path))
            (folder / _CONSTANTS).write_bytes(
                safetensors.torch.save({str(i): x.clone() for i, x in enumerate(constants)})
            )
            (folder / _TAPE).write_text(json.dumps(content))


def _name(library: Path) -> str:
    return f"{library.parent.name}.so"
