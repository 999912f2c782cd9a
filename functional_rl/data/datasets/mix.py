"""`DatasetMix`: a data set that fills a share of each minibatch of an agent that learns online."""

from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Transition, present
from functional_rl.data.replay.ring import take_rows

_FIELDS = ("obs", "action", "reward", "terminated", "next_obs", "truncated")


class DatasetMix(NamedTuple):
    rows: Transition
    share: float

    def mixed(self, batch: Transition, keys: Tensor) -> Transition:
        """The batch, [P, K, B], with the first rows of each minibatch drawn from the data set."""
        if present((batch.weight, batch.steps, batch.extras)):
            raise InputError(
                "a data set has only single steps without extras, so it cannot join this replay; leave out "
                "n_step, prioritized, and any memory or exploration that stores something"
            )
        count = round(self.share * batch.reward.shape[2])
        if not 0 < count < batch.reward.shape[2]:
            raise InputError(f"a dataset_share of {self.share} leaves a minibatch with rows of one kind only")
        rows = random.integers(
            random.fold_in(keys, 0), (batch.reward.shape[1], count), 0, len(self.rows.reward)
        )
        drawn = take_rows(self.rows, rows.to(self.rows.reward.device))

        def joined(own: Tensor, other: Tensor) -> Tensor:
            return torch.cat([other.to(own), own[:, :, count:]], 2)

        return batch._replace(**{x: tree.map(joined, getattr(batch, x), getattr(drawn, x)) for x in _FIELDS})
