"""The rows of a run's CSV files, and the watch for members that turn NaN."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import checkpoint
from functional_rl._base.errors import InputError
from functional_rl.core import tree_settings
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.evaluation import CUT_EPISODES, UNWRAPPED_RETURN, Played
from functional_rl.run.members import varied
from functional_rl.run.plan import Plan
from functional_rl.run.store import folder, tables
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.run.store.states import finite_members
from functional_rl.run.tensorboard import Boards
from functional_rl.training.carry import NO_ACTION
from functional_rl.training.driver import Episodes
from functional_rl.tree import Tree

Columns = dict[str, Sequence[Any]]
_COLUMNS = [
    "member",
    "seed",
    "step",
    "return",
    "return_std",
    "score",
    "episodes",
    "episode_return",
    "episode_length",
    UNWRAPPED_RETURN,
    CUT_EPISODES,
]


class Logs:
    """Writes a run's logs. `diverged` maps a member to the step at which it was found NaN."""

    def __init__(self, out: Path, plan: Plan, say: Callable[[str], None]) -> None:
        self.diverged: dict[int, int] = {}
        # Each member's last mean return beneath the wrappers, if one of them changed it.
        self.unwrapped: Array | None = None
        self._named: set[tuple[int, int]] = set()
        self._out, self._plan, self._members, self._say = out, plan, plan.members, say
        self._boards = Boards(out, plan.members) if plan.options.tensorboard else None

    def watch(self, step: int, state: Tree) -> None:
        """Note the members that have diverged since the last look."""
        pairs = zip(self._members, finite_members(state), strict=True)
        lost = [member for member, is_finite in pairs if not is_finite and member.number not in self.diverged]
        self.diverged |= {member.number: step for member in lost}
        for member in lost:
            outlook = "; the others go on" if self.has_sound_member else ""
            self._say(f"member {member.number} (seed {member.seed}) diverged to NaN by step {step}{outlook}")

    @property
    def has_sound_member(self) -> bool:
        return len(self.diverged) < len(self._members)

    def _name_faults(self, first_step: Array) -> None:
        for row, column in np.argwhere(first_step[:, :NO_ACTION]).tolist():
            if (row, column) not in self._named:
                self._named.add((row, column))
                member, what = (
                    self._members[row],
                    ("an observation", "a reward" + " or a signal" * bool(self._plan.agent.signals))[column],
                )
                warnings.warn(
                    f"the environment of member {member.number} (seed {member.seed}) returned {what} that "
                    f"is NaN or infinite at step {first_step[row, column]}, which can make that member "
                    "diverge",
                    stacklevel=1,
                )

    def _write(self, name: str, step: int, columns: Columns) -> None:
        rows = [
            {"member": m.number, "seed": m.seed, "step": step, **{name: c[i] for name, c in columns.items()}}
            for i, m in enumerate(self._members)
        ]
        tables.append_rows(self._out / name, rows)
        if self._boards:
            self._boards.add(Path(name).stem, step, columns)

    def _settings(self, state: Tree) -> Columns:
        fixed = {
            name: [tree_settings.shown(m.settings[name]) for m in self._members]
            for name in varied(self._members)
        }
        return {**fixed, **{name: _short(state.settings[name].tolist()) for name in self._plan.evolved}}

    def metrics(
        self, step: int, state: Tree, metrics: Mapping[str, Tensor | None], episodes: Episodes | None
    ) -> None:
        """Log the means of the updates' metrics, and of the training episodes, since the last row."""
        columns: Columns = {}
        if episodes:
            self._name_faults(episodes.first_fault_step)
        self.watch(step, state)
        if episodes:
            counts, returns, lengths = episodes.finished.T
            totals = {"return": returns, "length": lengths, **episodes.signals}
            means = {
                f"episode_{name}": [f"{x / n:.7g}" if n else "" for x, n in zip(own, counts, strict=True)]
                for name, own in totals.items()
            }
            lengths = {"episode_length": means["episode_length"]}
            columns = {"episodes": counts.astype(int).tolist(), **self._unless_diverged(means), **lengths}
        for name, values in sorted(metrics.items()):
            columns[name] = [""] * len(self._members) if values is None else _short(values.tolist())
        infos = self._unless_diverged(episodes.infos if episodes else {})
        self._write(folder.METRICS, step, _with_infos(columns, infos))

    def _unless_diverged(self, columns: Mapping[str, Sequence[Any]]) -> Columns:
        """A diverged member still acts, but what it achieves says nothing of its settings."""
        lost = [member.number in self.diverged for member in self._members]
        return {n: ["nan" if x else own for x, own in zip(lost, c, strict=True)] for n, c in columns.items()}

    def sound(self, step: int, state: Tree, returns: Array) -> Array:
        """Returns, [P, episodes], with NaN for a diverged member, whose discrete actions look valid."""
        self.watch(step, state)
        return np.where([[m.number in self.diverged] for m in self._members], np.nan, returns)

    def evaluation(self, step: int, state: Tree, played: Played) -> Array:
        """Log the episodes, and return each member's mean return."""
        returns = self.sound(step, state, played.returns)
        means: Array = returns.mean(1)
        columns: Columns = {"return": means.tolist(), "return_std": returns.std(1).tolist()}
        if (scores := self._plan.normalized(means)) is not None:
            columns["score"] = scores.tolist()
        infos = self._unless_diverged(played.infos)
        self.unwrapped = np.array(infos[UNWRAPPED_RETURN], float) if UNWRAPPED_RETURN in infos else None
        columns = _with_infos(columns | self._settings(state), infos)
        self._write(folder.EVALUATIONS, step, columns)
        return means

    def lineage(self, step: int, state: Tree, scores: Array, parents: list[int]) -> None:
        """Log a round of population-based training: each member's score before it, and its settings after."""
        numbers = [self._members[parent].number for parent in parents]
        self.diverged = {
            m.number: self.diverged[n]
            for m, n in zip(self._members, numbers, strict=True)
            if n in self.diverged
        }
        self._write(
            folder.LINEAGE, step, {"parent": numbers, "return": scores.tolist(), **self._settings(state)}
        )

    def snapshot(self, store: Checkpoints) -> dict[str, Any]:
        """How far the logs go, once they are safe on disk, and a copy of them."""
        contents = {}
        for name in folder.LOGS:
            if (path := self._out / name).exists():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                    contents[name] = torch.from_numpy(np.fromfile(file, np.uint8))
        sizes = {name: len(x) for name, x in contents.items()}
        return {
            "sizes": sizes,
            "copy": store.write("logs", contents),
            "diverged": list(self.diverged.items()),
        }

    def restore(self, saved: dict[str, Any] | None, store: Checkpoints) -> None:
        """Cut the logs back to a snapshot, or to nothing. The run writes the same rows again."""
        sizes, self.diverged = (saved["sizes"], dict(saved["diverged"])) if saved else ({}, {})
        copies = store.read(saved["copy"]) if saved and saved["copy"] else {}
        paths = {self._out / name: sizes.get(name, 0) for name in folder.LOGS}
        for path, size in paths.items():
            if path.name not in copies and size and not _ends_a_row(path, size):
                raise InputError(
                    f"{path} was changed or removed after the checkpoint was written. Put it back as it was; "
                    "if a spreadsheet saved it, its lines must end in LF alone again"
                )
            if (
                path.name in copies
                and path.exists()
                and not tables.continues(path.read_bytes(), bytes(copies[path.name].numpy()))
            ):
                raise InputError(
                    f"{path} was changed after the checkpoint was written, perhaps by a spreadsheet. "
                    "Rename or remove it, and resuming will write it again as it was"
                )
        for path, size in paths.items():
            copy = bytes(copies[path.name].numpy()) if path.name in copies else b""
            if path.exists() and path.read_bytes().startswith(copy):
                os.truncate(path, size)
            elif copy:
                checkpoint.write_atomically(path, copy)


def check_info_keys(plan: Plan, state: Tree) -> None:
    """Each becomes a column, so it needs a plain name of its own."""
    taken = {*_COLUMNS, *plan.settings, *getattr(state, "metrics", ())}
    for name in plan.agent.signals:
        if {name, f"episode_{name}"} & {*taken, *plan.options.info_keys} or name == "length":
            raise InputError(
                f"the signal {name!r} cannot be a column of the logs, since another has its name"
            )
    for key in plan.options.info_keys:
        if key in taken or not re.fullmatch(r"\w[\w./-]*", key):
            raise InputError(f"the info key {key!r} cannot be a column of the logs; rename it in a wrapper")


def _with_infos(columns: Columns, infos: Mapping[str, Sequence[Any]]) -> Columns:
    return columns | {name: x for name, x in infos.items() if name not in columns}


def _ends_a_row(path: Path, size: int) -> bool:
    return path.exists() and (content := path.read_bytes())[size - 1 : size] == b"\n" and b"\r" not in content


def _short(values: Sequence[float]) -> list[str]:
    return [f"{value:.7g}" for value in values]
