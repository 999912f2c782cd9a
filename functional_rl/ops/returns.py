"""Returns and advantages along axis 0, which is time. None of them carries a gradient.

`terminated` stops the bootstrap; either flag stops the sum. `next_value` is the value of each
step's own last observation, so the final step and a truncated one are bootstrapped from it.
"""

import torch
from torch import Tensor

from functional_rl._base import recurrence
from functional_rl.ops.losses import check_same_shape
from functional_rl.ops.targets import td_target

Number = float | Tensor


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Number,
    lam: Number,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    check_same_shape(reward=reward, value=value, truncated=truncated)
    error = td_target(reward, terminated, next_value, gamma) - value
    going_on = ~(terminated.bool() | truncated.bool())
    return sum_backwards(error, gamma * lam * going_on.to(error.dtype))


def td_lambda(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: Number, lam: Number
) -> Tensor:
    """TD(lambda) returns: `gae` plus the values, if within episodes `next_value[t]` is `value[t + 1]`."""
    check_same_shape(reward=reward, next_value=next_value, terminated=terminated, truncated=truncated)
    ended = terminated.bool() | truncated.bool()
    going_on = lam * torch.cat([~ended[:-1], torch.zeros_like(ended[:1])]).to(next_value.dtype)
    return sum_backwards(td_target(reward, terminated, (1 - going_on) * next_value, gamma), gamma * going_on)


def discounted_returns(
    reward: Tensor, terminated: Tensor, truncated: Tensor, gamma: Number, next_value: Tensor | None = None
) -> Tensor:
    """The discounted reward to the end of each episode. Without `next_value`, a cut counts as an end."""
    after = torch.zeros_like(reward) if next_value is None else next_value
    return td_lambda(reward, after, terminated, truncated, gamma, 1.0)


def sum_backwards(x: Tensor, decay: Tensor) -> Tensor:
    """`y[t] = x[t] + decay[t] * y[t + 1]`. One operator, so that a trace does not grow with time."""
    y: Tensor = recurrence.sum_backwards(x.detach(), decay.detach().to(x.dtype))
    return y
