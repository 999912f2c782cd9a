"""The rows of eval.csv and metrics.csv, and the watch for members that turn NaN."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from functional_rl import tree
from functional_rl.envs.groups import Array
from functional_rl.run import folder
from functional_rl.run.members import Member, varied
from functional_rl.tree import Tree


class Logs:
    """Writes a run's two CSV files. `diverged` maps a member to the step at which it was found NaN."""

    def __init__(self, out: Path, members: Sequence[Member], say: Callable[[str], None]) -> None:
        self.diverged: dict[int, int] = {}
        self._out, self._members, self._say = out, members, say
        self._varied = varied(members)

    def _watch(self, step: int, state: Tree) -> None:
        # Buffers are left out: an attention mask is infinite by design.
        params = [v.params for v in state.variables.values()] if hasattr(state, "variables") else state
        sums = [x.reshape(len(x), -1).sum(1) for x in tree.leaves(params) if x.is_floating_point()]
        for member, finite in zip(self._members, torch.stack(sums).isfinite().all(0).tolist(), strict=True):
            if not finite and member.number not in self.diverged:
                self.diverged[member.number] = step
                self._say(
                    f"member {member.number} (seed {member.seed}) diverged to NaN by step {step}; the others go on"
                )

    def _rows(self, step: int, columns: dict[str, Sequence[Any]]) -> list[dict[str, Any]]:
        return [
            {"member": m.number, "seed": m.seed, "step": step, **{name: c[i] for name, c in columns.items()}}
            for i, m in enumerate(self._members)
        ]

    def metrics(self, step: int, state: Tree, episodes: list[list[tuple[float, int]]] | None) -> None:
        """Log the latest update's metrics, and the training episodes that ended since the last row."""
        self._watch(step, state)
        columns: dict[str, Sequence[Any]] = {}
        if episodes is not None:
            columns["episodes"] = [len(own) for own in episodes]
            for index, name in enumerate(("episode_return", "episode_length")):
                columns[name] = [f"{np.mean([e[index] for e in own]):.7g}" if own else "" for own in episodes]
            for own in episodes:
                own.clear()
        # Before the first update the metrics are placeholders, not measurements.
        updated = not hasattr(state, "step") or bool(state.step.any())
        for name, values in sorted(getattr(state, "metrics", {}).items()):
            columns[name] = [f"{value:.7g}" if updated else "" for value in values.tolist()]
        folder.append_rows(self._out / folder.METRICS, self._rows(step, columns))

    def evaluation(self, step: int, state: Tree, returns: Array) -> Array:
        """Log returns of shape [P, episodes], and return each member's mean."""
        self._watch(step, state)
        # A discrete policy still picks valid actions from NaN values.
        returns = np.where([[m.number in self.diverged] for m in self._members], np.nan, returns)
        means: Array = returns.mean(1)
        columns = {"return": means.tolist(), "return_std": returns.std(1).tolist()}
        columns |= {name: [m.settings[name] for m in self._members] for name in self._varied}
        folder.append_rows(self._out / folder.EVALUATIONS, self._rows(step, columns))
        return means
