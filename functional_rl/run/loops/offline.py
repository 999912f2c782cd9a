"""The loop of agents that learn from a data set."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from functional_rl import random, tree
from functional_rl.core.batches import Transition
from functional_rl.data.datasets.dataset import reward_scale
from functional_rl.run.loops.common import Start
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.training.acting import SAMPLING_STREAM
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree

_OBSERVED_AT_ONCE = 8192


class OfflineLoop:
    """Counts updates, and makes one `train_step` call for every `updates_per_call` of them."""

    stride = 1

    def __init__(self, start: Start) -> None:
        plan, many, state, keys, *_ = start
        assert plan.dataset is not None
        dataset, options = plan.dataset.to(keys.device), plan.options
        self.step, self._per_call = 0, many.updates_per_call
        self._keys = random.fold_in(keys, SAMPLING_STREAM)
        scale = reward_scale(dataset) if options.normalize_rewards else 1.0

        def sample(keys: Tensor, call: Tensor) -> Transition:
            batch: Transition = dataset.sample(
                random.fold_in(keys, call), (many.updates_per_call, options.batch_size)
            )
            return batch._replace(reward=batch.reward * scale)

        for first in range(0, len(dataset) if many.observe else 0, _OBSERVED_AT_ONCE):
            rows = tree.take(dataset.transitions, slice(first, first + _OBSERVED_AT_ONCE))
            assert many.observe
            state = many.observe(state, tree.map(lambda x: x.expand(len(keys), *x.shape), rows))
        self.state, self._sample, self._train_step = (
            state,
            jit_detached(sample),
            jit_detached(many.train_step, donate=True),
        )
        # One update, discarded, so that a faulty part fails before anything is written.
        self._updated()

    def _updated(self) -> Tree:
        call = self._keys.new_full((), self.step // self._per_call)
        return self._train_step(self.state, self._sample(self._keys, call))

    def advance(self, stop: int) -> None:
        self.step += 1
        if self.step % self._per_call == 0:
            self.state = self._updated()

    def refresh(self) -> None:
        """`jit` looks at every call."""

    def take_episodes(self) -> None:
        return None

    def latest_rewards(self, steps: int) -> Tensor:
        return self._keys.new_zeros(0)

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        return {}, {"steps": self.step}

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        self.step = values["steps"]
        return 0
