"""The loop of agents that learn from replay."""

import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from functional_rl import naming, random, tree
from functional_rl._transfers import to_device
from functional_rl.data import PrioritizedReplay, Replay, dataset_from_replay
from functional_rl.data.interface import checked_replay
from functional_rl.envs.groups import Array
from functional_rl.errors import InputError
from functional_rl.run.loops.common import SAMPLING_STREAM, Start
from functional_rl.run.loops.rehearsal import check_fields_are_used
from functional_rl.run.members import Member
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.transforms.jit import disable_jit, jit_detached
from functional_rl.tree import Tree
from functional_rl.types import Transition


class OffPolicyLoop:
    """Steps every environment, stores the step, and makes the `train_step` calls that have come due."""

    donates = True

    def __init__(self, start: Start) -> None:
        many, state, keys, self.collector, options, self._first_steps, is_new = start
        self.state, self.options, self.step, self.calls = state, options, 0, 0
        self.stride = self.collector.envs.shape[1]
        self._shape = (many.updates_per_call, options.batch_size)
        # Exact, so that the count does not depend on how the steps are grouped.
        self._calls_per_step = Fraction(options.utd).limit_denominator(1_000_000) / many.updates_per_call
        self._train_step = jit_detached(many.train_step, donate=self.donates)
        self._observe = many.observe and jit_detached(many.observe)
        self._td_error = many.td_error and jit_detached(many.td_error)
        with disable_jit():
            example = self.collector.example(state)
        self.replay = self._make_replay(example)
        if options.save_replay and not isinstance(self.replay, Replay):
            raise InputError("save_replay needs a frl.data.Replay, or a subclass of it")
        self._has_priorities = hasattr(self.replay, "update_priorities")
        if self._has_priorities and many.td_error is None:
            raise InputError("prioritized replay needs an agent with a td_error function")
        self._sample = jit_detached(_sampler(self.replay, self._shape))
        self._keys = random.fold_in(keys, SAMPLING_STREAM).to(self.replay.device)
        self._device = keys.device
        # An overlapped run learns from whole blocks, and not from its last.
        block = self.stride * options.overlap
        learned = max(options.steps // block - 1, 0) * block if block else options.steps
        if self.calls_due(learned) == 0:
            warnings.warn(
                f"no update will be made: warmup is {options.warmup} of the {learned} steps to learn from",
                stacklevel=2,
            )
        else:
            self._rehearse(example, is_new)
        # Acting compiles second, because tracing the update hides the C++ compiler's slow first build.
        self.collector.example(state)

    def _make_replay(self, example: Transition, capacity: int | None = None) -> Any:
        o = self.options
        shared: dict[str, Any] = {"n_step": o.n_step, "directory": o.replay_dir or None}
        capacity = capacity or min(o.replay_size, max(o.steps, 2 * self.stride))
        if o.replay:
            return checked_replay(
                (o.replay if callable(o.replay) else naming.function(o.replay))(example, capacity)
            )
        if o.prioritized:
            return PrioritizedReplay(
                example, capacity, alpha=o.priority_alpha, beta=o.priority_beta, **shared
            )
        return Replay(example, capacity, **shared)

    def _rehearse(self, example: Transition, is_new: bool) -> None:
        """Make one update and discard it, so that a faulty part fails now and not after the warm-up."""
        scratch = self._make_replay(example, 2 * self.stride)
        scratch.add(example, np.ones(self.collector.envs.shape, bool))
        batch = tree.map(lambda x: x.to(self._device), scratch.gather(scratch.draw(self._keys, self._shape)))
        self._train_step(self.state, batch)
        if is_new:
            check_fields_are_used(self._train_step, self.state, batch)

    def calls_due(self, step: int) -> int:
        return (
            max(0, step - self.options.warmup)
            * self._calls_per_step.numerator
            // self._calls_per_step.denominator
        )

    def advance(self) -> None:
        self.store(*self.collect(self.state))
        self.learn_up_to(self.step)

    def collect(self, state: Tree) -> tuple[Transition, Array]:
        # Trained weights fill the replay better than chance does.
        uniform = self.step < self.options.warmup and not self.options.init_from
        result: tuple[Transition, Array] = self.collector.step(state, uniform=uniform)
        self.step += self.collector.envs.shape[1]
        return result

    def store(self, transitions: Transition, valid: Array) -> None:
        self.replay.add(transitions, valid)
        if self._observe:
            [counted] = to_device([valid], self._device)
            self.state = self._observe(self.state, transitions._replace(weight=counted.float()))

    def learn_up_to(self, step: int) -> None:
        if hasattr(self.replay, "anneal"):
            self.replay.anneal(step / self._first_steps)
        while self.calls < self.calls_due(step):
            self._learn()
            self.calls += 1

    def _learn(self) -> None:
        rows, batch = self._sample(self._keys, self._keys.new_full((), self.calls))
        if self.replay.device != self._device:
            batch = tree.map(lambda x: x.to(self._device), batch)
        if self._has_priorities and self._td_error:
            self.replay.update_priorities(rows, self._td_error(self.state, batch))
        self.state = self._train_step(self.state, batch)

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        values = {"collector": self.collector.snapshot(), "replay": self.replay.snapshot(store)}
        return {"carry": self.collector.carry}, values

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        self.replay.restore(store, values["replay"])
        lost = self.collector.restore(fill({"carry": self.collector.carry})["carry"], values["collector"])
        self.replay.end_episodes(lost)
        self.step = self.collector.steps * self.collector.envs.shape[1]
        self.calls = self.calls_due(self.step)
        return int(lost.sum())

    def save_replay(self, out: Path, members: Sequence[Member], say: Callable[[str], None]) -> None:
        """Write each member's replay as a data set. One with bad rows is named and left out."""
        spaces = self.collector.envs.observation_space, self.collector.envs.action_space
        for row, member in enumerate(members):
            path = out / f"replay-{member.number}-step-{self.step}.npz"
            try:
                dataset = dataset_from_replay(self.replay, row, *spaces)
            except InputError as error:
                say(f"the replay of member {member.number} is not saved: {error}")
                continue
            # A run that was cut off here has left this file, perhaps in part.
            path.unlink(missing_ok=True)
            dataset.save(path)


def _sampler(replay: Replay, shape: tuple[int, int]) -> Callable[[Tensor, Tensor], tuple[Tensor, Transition]]:
    """Not a method, since a loop that held its own bound method would keep its replay after the run."""

    def sample(keys: Tensor, call: Tensor) -> tuple[Tensor, Transition]:
        rows = replay.draw(random.fold_in(keys, call), shape)
        return rows, replay.gather(rows)

    return sample
