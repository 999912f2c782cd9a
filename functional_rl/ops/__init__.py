"""The maths of reinforcement learning: tensors in, tensors out, no networks."""

from functional_rl.ops.losses import half_mse, huber, mse
from functional_rl.ops.reductions import mean, mean_plus_std, minimum, random_subset
from functional_rl.ops.targets import fold_steps, polyak, smooth_action, td_target

__all__ = [
    "fold_steps",
    "half_mse",
    "huber",
    "mean",
    "mean_plus_std",
    "minimum",
    "mse",
    "polyak",
    "random_subset",
    "smooth_action",
    "td_target",
]
