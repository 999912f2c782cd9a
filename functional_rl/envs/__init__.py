"""Collection and evaluation on Gymnasium environments, for a whole population at once."""

from functional_rl.envs.collector import Collector
from functional_rl.envs.environments import Environments
from functional_rl.envs.evaluation import evaluate

__all__ = ["Collector", "Environments", "evaluate"]
