"""The stages that meet the data: observe and store a step; then sample, update and reprioritize."""

from dataclasses import dataclass

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._scan.layout import like
from functional_rl.core.agent import Agent
from functional_rl.core.protocols import Storage
from functional_rl.core.pure_replay import ReplayView
from functional_rl.spaces import check_shape
from functional_rl.training.carry import Carry, Drawn
from functional_rl.tree import Tree

# Beyond the number of any call of `train_step`.
_PERIODIC_STREAM = 1 << 61


@dataclass(frozen=True)
class Learning:
    """`num_envs` are a member's. `rollout_steps` is 0 unless the agent learns from rollouts."""

    many: Agent
    storage: Storage
    num_envs: int = 1
    rollout_steps: int = 0

    def observe(self, carry: Carry) -> Carry:
        assert carry.step
        if self.rollout_steps or not self.many.observe:
            return carry
        step, kept, _ = carry.step
        weight = kept.float() if isinstance(kept, Tensor) else torch.ones_like(step.reward)
        return carry._replace(state=self.many.observe(carry.state, step._replace(weight=weight)))

    def store(self, carry: Carry) -> Carry:
        assert carry.step
        return carry._replace(data=self.storage.add(carry.data, carry.step, carry.clock.steps))

    def sample(self, carry: Carry) -> Carry:
        keys, calls = carry.keys["sampling"], carry.clock.calls
        return carry._replace(
            drawn=Drawn(*self.storage.sample(carry.data, keys, calls, self._progress(carry)))
        )

    def update(self, carry: Carry) -> Carry:
        """One call of `train_step`."""
        state, drawn, many = carry.state, carry.drawn, self.many
        assert drawn
        if self.storage.is_prioritized:
            assert many.td_error
            errors = many.td_error(state, drawn.batch)
            check_shape("what td_error returns", errors, drawn.batch.reward.shape[:3])
            drawn = drawn._replace(errors=errors.float())
        if isinstance(carry.first_rates, Tensor):
            left = 1 - self._progress(carry, before=self.rollout_steps)
            state = state._replace(settings={**state.settings, "lr": carry.first_rates * left.float()})
        state = many.train_step(state, drawn.batch)
        # Afterwards, so that the update sees its observations as the acting policy did.
        if self.rollout_steps and many.observe:
            state = many.observe(state, tree.map(lambda x: x.flatten(1, 2), drawn.batch.transitions()))
        carry = self._with_metrics(carry, state, None)
        return carry._replace(
            state=state, drawn=drawn, clock=carry.clock._replace(calls=carry.clock.calls + 1)
        )

    def reprioritize(self, carry: Carry) -> Carry:
        assert carry.drawn
        _, rows, errors = carry.drawn
        if not isinstance(errors, Tensor):
            return carry
        return carry._replace(data=self.storage.update_priorities(carry.data, rows, errors))

    def periodic(self, index: int, carry: Carry) -> Carry:
        """The agent's periodic stage of this number."""
        clock, keys = carry.clock, random.fold_in(carry.keys["sampling"], _PERIODIC_STREAM + index)
        keys = random.fold_in(random.fold_in(keys, clock.steps), clock.calls)
        view = ReplayView(self.storage.whole(carry.data, clock.steps))
        state = self.many.periodic[index].run(carry.state, view, keys)
        state = like(carry.state, state, "a periodic stage must return a state")
        return self._with_metrics(carry, state, index)._replace(state=state)

    def writer_of(self, metric: str) -> int | None:
        """The number of the periodic stage that writes it, or None for the update."""
        return next((i for i, stage in enumerate(self.many.periodic) if metric in stage.metrics), None)

    def _with_metrics(self, carry: Carry, state: Tree, writer: int | None) -> Carry:
        sums = carry.metric_sums or {}
        new = {
            n: total + state.metrics[n].double() for n, total in sums.items() if self.writer_of(n) == writer
        }
        return carry._replace(metric_sums=sums | new) if new else carry

    def _progress(self, carry: Carry, before: int = 0) -> Tensor:
        return ((carry.clock.steps - before) * self.num_envs).double() / carry.clock.horizon
