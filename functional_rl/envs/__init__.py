"""Collection and evaluation on Gymnasium environments and batched simulators, for a whole population."""

from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.collector import Collector
from functional_rl.envs.host.environments import Environments
from functional_rl.envs.host.evaluation import evaluate

__all__ = ["Batched", "Collector", "Environments", "evaluate"]
