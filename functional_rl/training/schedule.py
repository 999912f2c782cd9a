"""`Schedule`: after which steps of the environments a run calls `train_step`."""

from fractions import Fraction
from typing import NamedTuple

from functional_rl.core.agent import Agent


class Schedule(NamedTuple):
    """Once `warmup` of a member's steps have passed, `calls` come due in every `period` of them."""

    warmup: int
    calls: int
    period: int
    num_envs: int
    rollout_steps: int = 0

    @classmethod
    def of(cls, agent: Agent, num_envs: int, *, warmup: int, utd: float, rollout_steps: int) -> "Schedule":
        if agent.learns_from == "rollouts":
            return cls(0, 1, rollout_steps * num_envs, num_envs, rollout_steps)
        if agent.learns_from == "dataset":
            # Offline, a step is one update.
            return cls(0, 1, agent.updates_per_call, 1)
        # Exact, so that the count does not depend on how the steps are grouped.
        rate = Fraction(utd).limit_denominator(1_000_000) / agent.updates_per_call
        return cls(warmup, rate.numerator, rate.denominator, num_envs)

    def due(self, step: int) -> int:
        """All the calls up to a member's `step`."""
        return max(0, step - self.warmup) * self.calls // self.period

    def runs(self, step: int, count: int) -> tuple[tuple[int, int], ...]:
        """The next `count` steps of each environment, as pairs of some steps and the calls that follow."""
        found, last = [], step + count * self.num_envs
        while step < last:
            next_due = (
                self.warmup + -(-(self.due(step) + 1) * self.period // self.calls) if self.calls else last
            )
            steps = -(-(min(next_due, last) - step) // self.num_envs)
            found.append((steps, self.due(step + steps * self.num_envs) - self.due(step)))
            step += steps * self.num_envs
        return tuple(found)
