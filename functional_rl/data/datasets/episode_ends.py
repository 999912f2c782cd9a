"""Finds the ends of episodes that no row of a run's replay is flagged with."""

import torch

from functional_rl import tree
from functional_rl.data.datasets.dataset import Dataset, columns_of
from functional_rl.data.datasets.loading import load_dataset


def with_every_end(dataset: Dataset) -> Dataset:
    """Flag as truncated each row that the next does not continue.

    That is so before a step whose last observation was lost, and where a resumed run began a new episode.
    """
    rows = dataset.transitions
    is_broken = torch.zeros_like(rows.truncated)
    for obs, next_obs in zip(tree.leaves(rows.obs), tree.leaves(rows.next_obs), strict=True):
        is_broken[:-1] |= (obs[1:] != next_obs[:-1]).unsqueeze(-1).flatten(1).any(1)
    is_broken &= ~(rows.terminated | rows.truncated)
    if not is_broken.any():
        return dataset
    columns = columns_of(rows._replace(truncated=rows.truncated | is_broken))
    return load_dataset(columns, dataset.observation_space, dataset.action_space, signals=tuple(rows.signals))
