"""The loop of agents that learn from rollouts."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._transfers import to_device
from functional_rl.data.memory import check_fits
from functional_rl.envs import Collector, Environments
from functional_rl.run.checkpoints import Checkpoints
from functional_rl.run.loop import ACTING_STREAM, Episodes
from functional_rl.run.options import RunOptions
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree
from functional_rl.types import Agent, Rollout, Transition


class OnPolicyLoop:
    """Steps every environment, and makes one `train_step` call on each `rollout_steps` of them."""

    def __init__(
        self, many: Agent, state: Tree, keys: Tensor, envs: Environments, options: RunOptions
    ) -> None:
        self.state, self.stride, self._options = state, envs.shape[1], options
        self._collector = Collector(many, envs, random.fold_in(keys, ACTING_STREAM))
        self._train_step = jit_detached(many.train_step, donate=True)
        self._observe = many.observe and jit_detached(many.observe)
        self._first_rates = state.settings["lr"].clone() if options.anneal_lr else None
        example = _as_rollout(self._collector.example(state), np.ones(envs.shape, bool))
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

    @property
    def step(self) -> int:
        return self._collector.steps * self.stride

    @property
    def episodes(self) -> Episodes:
        return self._collector.episodes

    def advance(self) -> None:
        at = self._collector.steps % self._options.rollout_steps
        step = _as_rollout(*self._collector.step(self.state))
        for column, values in zip(self._columns, tree.leaves(step), strict=True):
            column[:, at] = values
        if at + 1 == self._options.rollout_steps:
            self._learn()

    def _learn(self) -> None:
        if self._first_rates is not None:
            left = 1 - (self.step - self._options.rollout_steps * self.stride) / self._options.steps
            self.state = self.state._replace(settings={**self.state.settings, "lr": self._first_rates * left})
        self.state = self._train_step(self.state, self._rollout)
        # Afterwards, so that the update sees its observations as the acting policy did.
        if self._observe:
            rows = tree.map(lambda x: x.flatten(1, 2), self._rollout)
            self.state = self._observe(self.state, Transition(*rows[:6], weight=rows.valid.float()))

    def blank(self) -> Tree:
        return {"carry": self._collector.carry, "rollout": self._rollout}

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        return self.blank(), self._collector.snapshot()

    def restore(self, store: Checkpoints, tensors: Tree, values: dict[str, Any]) -> int:
        tree.map(Tensor.copy_, self._rollout, tensors["rollout"])
        lost = self._collector.restore(tensors["carry"], values)
        last = (self._collector.steps - 1) % self._options.rollout_steps
        self._rollout.truncated[:, last] |= torch.from_numpy(lost).to(self._rollout.truncated.device)
        return int(lost.sum())


def _as_rollout(step: Transition, valid: Any) -> Rollout:
    return Rollout(*step[:6], extras=step.extras, valid=to_device([valid], step.reward.device)[0])
