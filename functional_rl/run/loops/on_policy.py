"""The loop of agents that learn from rollouts."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._transfers import to_device
from functional_rl.data.memory import check_fits
from functional_rl.run.loops.common import Start
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.schedules import annealed
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree
from functional_rl.types import Rollout, Transition


class OnPolicyLoop:
    """Steps every environment, and makes one `train_step` call on each `rollout_steps` of them."""

    def __init__(self, start: Start) -> None:
        many, state, keys, self.collector, options, *_ = start
        envs = self.collector.envs
        self.state, self.step, self.stride, self._options = state, 0, envs.shape[1], options
        self._train_step = jit_detached(many.train_step, donate=True)
        self._observe = many.observe and jit_detached(many.observe)
        self._first_rates = state.settings["lr"].clone() if options.anneal_lr else None
        example = _as_rollout(self.collector.example(state), np.ones(envs.shape, bool))
        size = options.rollout_steps * sum(x.nbytes for x in tree.leaves(example))
        check_fits("the rollout", size, keys.device, "lower rollout_steps or the number of members")
        self._rollout = tree.map(lambda x: torch.stack([x] * options.rollout_steps, 1), example)
        self._columns = tree.leaves(self._rollout)
        if options.steps < options.rollout_steps * self.stride:
            warnings.warn(
                f"no update will be made: one rollout takes {options.rollout_steps * self.stride} steps",
                stacklevel=2,
            )
        else:
            # One update, discarded, so that a faulty part fails before anything is written.
            self._train_step(state, self._rollout)

    def advance(self) -> None:
        at = self.collector.steps % self._options.rollout_steps
        step = _as_rollout(*self.collector.step(self.state))
        self.step += self.stride
        for column, values in zip(self._columns, tree.leaves(step), strict=True):
            column[:, at] = values
        if at + 1 == self._options.rollout_steps:
            self._learn()

    def _learn(self) -> None:
        if self._first_rates is not None:
            start = self.step - self._options.rollout_steps * self.stride
            rates = annealed(self._first_rates, start, self._options.steps)
            self.state = self.state._replace(settings={**self.state.settings, "lr": rates})
        self.state = self._train_step(self.state, self._rollout)
        # Afterwards, so that the update sees its observations as the acting policy did.
        if self._observe:
            rows = tree.map(lambda x: x.flatten(1, 2), self._rollout)
            self.state = self._observe(self.state, Transition(*rows[:6], weight=rows.valid.float()))

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        return {"carry": self.collector.carry, "rollout": self._rollout}, self.collector.snapshot()

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        tensors = fill(self.snapshot(store)[0])
        tree.map(Tensor.copy_, self._rollout, tensors["rollout"])
        lost = self.collector.restore(tensors["carry"], values)
        self.step = self.collector.steps * self.stride
        last = (self.collector.steps - 1) % self._options.rollout_steps
        self._rollout.truncated[:, last] |= torch.from_numpy(lost).to(self._rollout.truncated.device)
        return int(lost.sum())


def _as_rollout(step: Transition, valid: Any) -> Rollout:
    return Rollout(*step[:6], extras=step.extras, valid=to_device([valid], step.reward.device)[0])
