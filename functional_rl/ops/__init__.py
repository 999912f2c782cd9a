"""The maths of reinforcement learning: tensors in, tensors out, no networks."""

from functional_rl.ops.distributions import ActionValues, Categorical, Gaussian, Sample, SquashedGaussian
from functional_rl.ops.losses import expectile, half_mse, huber, mse, quantile_huber
from functional_rl.ops.moments import Moments
from functional_rl.ops.reductions import mean, mean_plus_std, minimum, random_subset, truncated_atoms
from functional_rl.ops.returns import discounted_returns, gae, td_lambda
from functional_rl.ops.running_sums import RunningSums
from functional_rl.ops.targets import fold_steps, held, polyak, smooth_action, td_target

__all__ = [
    "ActionValues",
    "Categorical",
    "Gaussian",
    "Moments",
    "RunningSums",
    "Sample",
    "SquashedGaussian",
    "discounted_returns",
    "expectile",
    "fold_steps",
    "gae",
    "half_mse",
    "held",
    "huber",
    "mean",
    "mean_plus_std",
    "minimum",
    "mse",
    "polyak",
    "quantile_huber",
    "random_subset",
    "smooth_action",
    "td_lambda",
    "td_target",
    "truncated_atoms",
]
