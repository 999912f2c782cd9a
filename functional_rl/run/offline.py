"""The loop of agents that learn from a data set."""

from typing import Any

from torch import Tensor

from functional_rl import random, tree
from functional_rl.data import Dataset
from functional_rl.errors import InputError
from functional_rl.run.checkpoints import Checkpoints
from functional_rl.run.loop import SAMPLING_STREAM
from functional_rl.run.options import RunOptions
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree
from functional_rl.types import Agent, Transition

_OBSERVED_AT_ONCE = 8192
_RETURN_RANGE = 1000.0


class OfflineLoop:
    """Counts updates, and makes one `train_step` call for every `updates_per_call` of them."""

    stride = 1
    episodes = None

    def __init__(self, many: Agent, state: Tree, keys: Tensor, dataset: Dataset, options: RunOptions) -> None:
        self.step, self._per_call = 0, many.updates_per_call
        self._keys = random.fold_in(keys, SAMPLING_STREAM)
        dataset = dataset.to(keys.device)
        scale = _reward_scale(dataset) if options.normalize_rewards else 1.0

        def sample(keys: Tensor, call: Tensor) -> Transition:
            batch = dataset.sample(random.fold_in(keys, call), (many.updates_per_call, options.batch_size))
            return batch._replace(reward=batch.reward * scale)

        for start in range(0, len(dataset) if many.observe else 0, _OBSERVED_AT_ONCE):
            rows = tree.take(dataset.transitions, slice(start, start + _OBSERVED_AT_ONCE))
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

    def advance(self) -> None:
        self.step += 1
        if self.step % self._per_call == 0:
            self.state = self._updated()

    def blank(self) -> Tree:
        return {}

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        return {}, {"steps": self.step}

    def restore(self, store: Checkpoints, tensors: Tree, values: dict[str, Any]) -> int:
        self.step = values["steps"]
        return 0


def _reward_scale(dataset: Dataset) -> float:
    spread = float(dataset.episode_returns.max() - dataset.episode_returns.min())
    if spread == 0:
        raise InputError("normalize_rewards needs episodes whose returns differ")
    return _RETURN_RANGE / spread
