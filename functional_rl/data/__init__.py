"""Where batches come from: replay and offline data sets. They live outside the state."""

from functional_rl.core.pure_replay import PureReplay
from functional_rl.data.datasets.dataset import Dataset
from functional_rl.data.datasets.loading import dataset_from_replay, load_dataset
from functional_rl.data.replay.hindsight import HindsightReplay
from functional_rl.data.replay.prioritized import PrioritizedReplay
from functional_rl.data.replay.uniform import Replay

__all__ = [
    "Dataset",
    "HindsightReplay",
    "PrioritizedReplay",
    "PureReplay",
    "Replay",
    "dataset_from_replay",
    "load_dataset",
]
