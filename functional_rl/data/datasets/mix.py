"""`DatasetMix`: a data set that fills a share of each minibatch of an agent that learns online."""

from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Transition, present
from functional_rl.data.datasets.dataset import Dataset


class DatasetMix(NamedTuple):
    dataset: Dataset
    share: float

    def mixed(self, batch: Transition, keys: Tensor) -> Transition:
        """The batch, [P, K, B], with the first rows of each minibatch drawn from the data set.

        They run on for as many steps as the batch's own.
        """
        _, updates, size, *length = batch.reward.shape
        count = round(self.share * size)
        if not 0 < count < size:
            raise InputError(f"a dataset_share of {self.share} leaves a minibatch with rows of one kind only")
        drawn = self.dataset.sample(
            random.fold_in(keys, 0),
            (updates, count),
            n_step=batch.later_rewards.shape[-1] + 1 if present(batch.later_rewards) else 1,
            sequence_length=length[0] if length else 0,
        )
        if present(drawn.weight) and not present(batch.weight):
            batch = batch._replace(weight=torch.ones_like(batch.reward))
        drawn = _with_fields_of(batch, drawn)

        def joined(own: Tensor, other: Tensor) -> Tensor:
            return torch.cat([other.to(own), own[:, :, count:]], 2)

        fields = {name: own for name, own in batch._asdict().items() if present(own)}
        return batch._replace(**tree.map(joined, fields, {name: getattr(drawn, name) for name in fields}))

    def own(self, drawn: tree.T) -> tree.T:
        """Of tensors that lead with [P, K, B], the part that is still about the replay's rows."""
        return tree.map(lambda x: x[:, :, round(self.share * x.shape[2]) :], drawn)


def _with_fields_of(batch: Transition, drawn: Transition) -> Transition:
    """The data set's rows, with what the replay's have besides."""
    if present(batch.weight) and not present(drawn.weight):
        drawn = drawn._replace(weight=torch.ones_like(drawn.reward))
    if present(batch.steps) and not present(drawn.steps):
        drawn = drawn._replace(steps=torch.ones_like(drawn.reward))
    if present(batch.extras):
        entries = batch.extras.items() if isinstance(batch.extras, dict) else [("extras", batch.extras)]
        unknown = [name for name, x in entries if name != "memory" and present(x)]
        if unknown:
            raise InputError(
                f"a data set cannot join this replay, which stores {unknown[0]!r} with each step; "
                "leave out the exploration that stores it"
            )
        count = drawn.reward.shape[2]
        drawn = drawn._replace(extras=tree.map(lambda x: torch.zeros_like(x[:, :, :count]), batch.extras))
    missing = [name for name in batch.signals if name not in drawn.signals]
    if missing:
        raise InputError(
            f"the data set lacks the signal {missing[0]!r}; load it with "
            f"frl.data.load_dataset(..., signals={tuple(batch.signals)})"
        )
    return drawn._replace(
        signals={name: drawn.signals[name] for name in batch.signals},
        later_signals={name: drawn.later_signals[name] for name in batch.later_signals},
    )
