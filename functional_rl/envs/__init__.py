"""Collection and evaluation on Gymnasium environments and batched simulators, for a whole population."""

from functional_rl.envs.batched import Batched
from functional_rl.envs.collector import Collector
from functional_rl.envs.environments import Environments
from functional_rl.envs.evaluation import evaluate

__all__ = ["Batched", "Collector", "Environments", "evaluate"]
