"""Keeps a tape on disk with its constants, so that another process need not trace."""

import json
import os
import platform
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from functional_rl._compiler import cache
from functional_rl._compiler.cpu import native, tape

_TAPE, _CONSTANTS = "tape.json", "constants.safetensors"


class Stored(NamedTuple):
    """The tape takes the tensors at the positions `reads`, among some buffers and then the `constants`."""

    tape: tape.Tape
    reads: list[int]
    constants: list[Tensor]


def _key(name: object) -> tuple[object, ...]:
    processor = platform.machine(), sorted(torch.cpu.get_capabilities().items())
    return cache.package_digest(), torch.__file__, platform.libc_ver(), processor, os.environ.get("CXX"), name


def load(name: object) -> Stored | None:
    with cache.entry(*_key(name)) as folder:
        if not (folder / _TAPE).exists():
            return None
        content = json.loads((folder / _TAPE).read_text())
        constants = safetensors.torch.load((folder / _CONSTANTS).read_bytes())
    words = [x if isinstance(x, int) else native.Kernel(x) for x in content["words"]]
    played = tape.Tape(words, content["sizes"], player=native.Kernel(content["player"]))
    if not native.are_loaded(played.kernels):
        return None
    return Stored(played, content["reads"], [constants[str(i)].clone() for i in range(len(constants))])


def save(name: object, stored: Stored) -> None:
    played, constants = stored.tape, stored.constants
    # A constant with gaps would come back in another layout.
    if not all(x.is_contiguous() and not x.storage_offset() for x in constants):
        return
    content = {
        "words": [x if isinstance(x, int) else x.name for x in played.words],
        "player": played.player.name,
        "sizes": played.sizes,
        "reads": stored.reads,
    }
    with cache.entry(*_key(name)) as folder:
        (folder / _CONSTANTS).write_bytes(
            safetensors.torch.save({str(i): x.clone() for i, x in enumerate(constants)})
        )
        (folder / _TAPE).write_text(json.dumps(content))
