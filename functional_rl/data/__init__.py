"""Where batches come from. These objects are mutable, and live outside the state."""

from functional_rl.data.prioritized import PrioritizedReplay
from functional_rl.data.replay import Replay

__all__ = ["PrioritizedReplay", "Replay"]
