"""`Job`: takes one population from wherever its folder stands to the sweep's last step."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from functional_rl._base.errors import InputError
from functional_rl.experiments.sweeps.layout import Population
from functional_rl.experiments.sweeps.request import Request
from functional_rl.run import behaviour
from functional_rl.run.runner import Result, execute
from functional_rl.run.store import folder
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.run.store.folder import Json

_OUTCOME = "outcome.json"


class Job(NamedTuple):
    """`lengths` is the sweep's first number of steps, and each that it was extended to.

    `records` are those of the population's code, which the sweep has checked.
    """

    request: Request
    population: Population
    out: Path
    identity: str
    lengths: list[int]
    records: behaviour.Records

    @property
    def path(self) -> Path:
        return self.out / self.population.folder

    def _described(self) -> Json | None:
        if not (self.path / folder.DESCRIPTION).exists():
            return None
        described = folder.read_json(self.path / folder.DESCRIPTION)
        if described.get("sweep") != {"identity": self.identity, "folder": self.population.folder}:
            raise InputError(f"{self.path} holds a run of another sweep, or of another split of this one")
        return described

    def outcome(self) -> Json:
        """The last length that was completed, with the members' returns there."""
        if self._described() and (self.path / _OUTCOME).exists():
            return folder.read_json(self.path / _OUTCOME)
        return {"steps": 0, "returns": [], "diverged": []}

    def finished(self) -> bool:
        return bool(self.outcome()["steps"] >= self.lengths[-1])

    def check_resumable(self) -> None:
        if self.outcome()["steps"] and Checkpoints(self.path).values is None:
            raise InputError(f"{self.path} has no checkpoint, so the sweep cannot be extended")

    def run(self, *, quiet: bool) -> None:
        # Through every length in turn, so that results do not depend on when a population started.
        for steps in self.lengths:
            if self.outcome()["steps"] < steps:
                result = self._reach(steps, quiet)
                numbers = [member.number for member in self.population.members]
                returns = () if result.returns is None else zip(numbers, result.returns.tolist(), strict=True)
                outcome = {"returns": list(returns), "diverged": list(result.diverged.items())}
                folder.write_json(self.path / _OUTCOME, {"steps": steps, **outcome})

    def _reach(self, steps: int, quiet: bool) -> Result:
        described = self._described()
        steps = max(steps, described["options"]["steps"]) if described else steps
        plan = self.request.plan(self.population.static, steps=steps)
        sources = {**plan.sources, "sweep": {"identity": self.identity, "folder": self.population.folder}}
        plan = dataclasses.replace(plan, members=self.population.members, sources=sources)
        # Without checkpoints, it starts over.
        is_begun = described and described["options"]["checkpoint_every"]
        earlier = described.get("behaviour", {}) if described and is_begun else {}
        records = behaviour.continued(earlier, self.records, self.path, allow_changes=True)
        return execute(plan, self.path, described, records=records, quiet=quiet)
