"""The loop for a replay that Python must write to: one of images or goals, a user's, or one elsewhere."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.transfers import to_device
from functional_rl.core.batches import Transition
from functional_rl.data import Replay
from functional_rl.data.datasets.mix import DatasetMix
from functional_rl.envs import Collector
from functional_rl.envs.host.buffers import Array
from functional_rl.run import dry_run
from functional_rl.run.loops.common import Episodes, Start
from functional_rl.run.loops.compiled import finished_of
from functional_rl.run.replays import make_replay
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.training.acting import ACTING_STREAM, SAMPLING_STREAM
from functional_rl.transforms.jit import disable_jit, jit_detached, jit_is_disabled
from functional_rl.tree import Tree


class OffPolicyLoop:
    """Steps every environment, stores the step, and makes the `train_step` calls that have come due."""

    donates = True

    def __init__(self, start: Start) -> None:
        plan, many, state, keys, envs, self._first_steps, *_ = start
        self.state, self.options, self.step, self.calls, self.stride = (
            state,
            plan.options,
            0,
            0,
            plan.num_envs,
        )
        self.collector = Collector(many, envs, random.fold_in(keys, ACTING_STREAM))
        self.calls_due, self._device = plan.schedule.due, keys.device
        self._rewards: list[Tensor] | None = [] if plan.agent.assumes.limits_rewards else None
        self._train_step = jit_detached(many.train_step, donate=self.donates)
        self._observe = many.observe and jit_detached(many.observe)
        with disable_jit():
            example = self.collector.example(state)
        self.replay = make_replay(start, example)
        self._td_error = (
            many.td_error and hasattr(self.replay, "update_priorities") and jit_detached(many.td_error)
        )
        sample = _sampler(
            self.replay, (many.updates_per_call, plan.options.batch_size), plan.prior_on(self.replay.device)
        )
        self._sample = jit_detached(sample) if getattr(self.replay, "compiles", True) else sample
        self._keys = random.fold_in(keys, SAMPLING_STREAM).to(self.replay.device)
        # An overlapped run learns from whole blocks, and not from its last.
        block, steps = self.stride * plan.options.overlap, plan.options.steps
        self._learns = dry_run.will_learn(
            plan.schedule, max(steps // block - 1, 0) * block if block else steps
        )
        if self._learns:
            dry_run.dry_run_update(start, self._train_step, example)
        # Acting compiles second, because tracing the update hides the C++ compiler's slow first build.
        self.collector.example(state)

    def advance(self, stop: int) -> None:
        self.store(*self.collect(self.state))
        self.learn_up_to(self.step)

    def refresh(self) -> None:
        """`jit` looks at every call."""

    def take_episodes(self) -> Episodes:
        finished = np.array(list(map(finished_of, self.collector.episodes)))
        for own in self.collector.episodes:
            own.clear()
        return Episodes(finished, self.collector._spoiled, self.collector._take_infos())

    def latest_rewards(self, steps: int) -> Tensor:
        rewards, self._rewards = self._rewards, []
        return torch.cat(rewards) if rewards else torch.zeros(0)

    def collect(self, state: Tree) -> tuple[Transition, Array]:
        # Trained weights fill the replay better than chance does.
        uniform = self.step < self.options.warmup and not self.options.init_from
        result: tuple[Transition, Array] = self.collector.step(state, uniform=uniform)
        self.step += self.collector.envs.shape[1]
        return result

    def store(self, transitions: Transition, valid: Array) -> None:
        self.replay.add(transitions, valid)
        if self.collector.envs._may_lose_final_obs and not valid.all():
            self.replay.end_episodes(~valid & transitions.truncated.numpy(force=True))
        if self._rewards is not None:
            self._rewards.append(transitions.reward.clone())
        if self._observe:
            [counted] = to_device([valid], self._device)
            self.state = self._observe(self.state, transitions._replace(weight=counted.float()))

    def learn_up_to(self, step: int) -> None:
        if self._learns:
            # Sampling compiles with the first row, since an empty replay refuses it.
            self._learns = False
            self._prepare()
        if hasattr(self.replay, "anneal"):
            self.replay.anneal(step / self._first_steps)
        while self.calls < self.calls_due(step):
            self._learn()
            self.calls += 1

    def _batch(self) -> tuple[Tensor, Transition]:
        rows, batch = self._sample(self._keys, self._keys.new_full((), self.calls))
        return rows, batch if self.replay.device == self._device else tree.map(
            lambda x: x.to(self._device), batch
        )

    def _prepare(self) -> None:
        if isinstance(self.replay, Replay) and self.replay.added.all() and not jit_is_disabled():
            _, batch = self._batch()
            if self._td_error:
                self._td_error(self.state, batch)

    def _learn(self) -> None:
        rows, batch = self._batch()
        if self._td_error:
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


def _sampler(
    replay: Replay, shape: tuple[int, int], prior: DatasetMix | None
) -> Callable[[Tensor, Tensor], tuple[Tensor, Transition]]:
    """Not a method, since a loop that held its own bound method would keep its replay after the run."""

    def sample(keys: Tensor, call: Tensor) -> tuple[Tensor, Transition]:
        keys = random.fold_in(keys, call)
        batch = replay.gather(rows := replay.draw(keys, shape))
        return rows, prior.mixed(batch, keys) if prior else batch

    return sample
