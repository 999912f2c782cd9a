"""`Checkpoints`: files that never change, and one manifest whose replacement commits them."""

import hashlib
import json
import os
import re
from pathlib import Path

from torch import Tensor

from functional_rl import checkpoint
from functional_rl._base.errors import InputError
from functional_rl.run.store import folder
from functional_rl.run.store.folder import Json
from functional_rl.tree import Tree

_MANIFEST = "manifest.json"


def digest(value: object) -> str:
    """A checksum of JSON values."""
    return hashlib.sha256(folder.to_json(value, sort_keys=True).encode()).hexdigest()


class Checkpoints:
    """The latest checkpoint of a run. `values` is what was last committed: empty or None at first.

    `write` stores a tree of tensors and returns a reference to it. A file stays for as long as the
    committed values refer to it, so a checkpoint can build on those before it.
    """

    def __init__(self, out: Path) -> None:
        self._folder = out / folder.CHECKPOINT
        self.values: Json | None = None
        self._written = 0
        if (path := self._folder / _MANIFEST).exists():
            manifest = folder.read_json(path)
            if manifest.pop("checksum", None) != digest(manifest):
                raise InputError(f"the checkpoint is damaged: {path} does not match its checksum")
            self.values, self._written = manifest["values"], manifest["written"]

    def begin(self) -> None:
        """Commit empty values before a run's first log, so that a lost checkpoint is not taken for none.

        Otherwise resuming would start again, and erase the logs and the trained state.
        """
        if self.values is not None:
            return
        out = self._folder.parent
        if any((out / name).exists() for name in (folder.STATE, *folder.LOGS)):
            raise InputError(f"the checkpoint is damaged: {self._folder / _MANIFEST} is missing")
        self._folder.mkdir(exist_ok=True)
        self.commit({})

    def write(self, kind: str, tensors: Tree) -> dict[str, str]:
        self._folder.mkdir(exist_ok=True)
        self._written += 1
        name, content = f"{self._written:06}-{kind}.safetensors", checkpoint.to_bytes(tensors)
        checkpoint.write_atomically(self._folder / name, content)
        return {"file": name, "sha256": hashlib.sha256(content).hexdigest()}

    def read(self, reference: dict[str, str]) -> dict[str, Tensor]:
        path = self._folder / Path(reference["file"]).name
        if not path.is_file():
            raise InputError(f"the checkpoint is damaged: {path} is missing")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != reference["sha256"]:
                raise InputError(f"the checkpoint is damaged: {path} does not match its checksum")
        return checkpoint.read_tensors(path)

    def fill(self, reference: dict[str, str], like: Tree) -> Tree:
        return checkpoint.fill(like, self.read(reference), "the checkpoint")

    def commit(self, values: Json) -> None:
        manifest = {"format": folder.FORMAT, "written": self._written, "values": values}
        text = folder.to_json({**manifest, "checksum": digest(manifest)})
        self._sync()
        checkpoint.write_atomically(self._folder / _MANIFEST, text.encode())
        self._sync()
        self.values = json.loads(text)["values"]
        self.tidy()

    def tidy(self) -> None:
        """Remove what the committed values do not refer to: older files, and those of a failed write."""
        kept = set(re.findall(r'"file": "(.*?)"', json.dumps(self.values)))
        for path in self._folder.glob("[0-9]*-*.safetensors*"):
            if path.name not in kept:
                path.unlink()

    def _sync(self) -> None:
        # After a power cut, the renames must have reached the disk in order.
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
