"""Returns and advantages along axis 0, which is time.

`terminated` stops the bootstrap; either flag stops the sum. `next_value` is the value of each
step's own last observation, so the final step and a truncated one are bootstrapped from it.
A gradient flows through rewards, gamma and lambda. The values are `held`, unless `through_values` is set.
"""

import torch
from torch import Tensor

from functional_rl._base import recurrence
from functional_rl._base.torch_transforms import is_differentiated
from functional_rl.ops.losses import check_same_shape
from functional_rl.ops.targets import held, td_target

Number = float | Tensor


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Number,
    lam: Number,
    *,
    through_values: bool = False,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    check_same_shape(reward=reward, value=value, truncated=truncated)
    value, next_value = (x if through_values else held(x) for x in (value, next_value))
    error = td_target(reward, terminated, next_value, gamma, through_values=True) - value
    going_on = ~(terminated.bool() | truncated.bool())
    return sum_backwards(error, gamma * lam * going_on.to(error.dtype))


def td_lambda(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Number,
    lam: Number,
    *,
    through_values: bool = False,
) -> Tensor:
    """TD(lambda) returns: `gae` plus the values, if within episodes `next_value[t]` is `value[t + 1]`."""
    check_same_shape(reward=reward, next_value=next_value, terminated=terminated, truncated=truncated)
    ended = terminated.bool() | truncated.bool()
    going_on = lam * torch.cat([~ended[:-1], torch.zeros_like(ended[:1])]).to(next_value.dtype)
    bootstrapped = (1 - going_on) * (next_value if through_values else held(next_value))
    return sum_backwards(
        td_target(reward, terminated, bootstrapped, gamma, through_values=True), gamma * going_on
    )


def discounted_returns(
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Number,
    next_value: Tensor | None = None,
    *,
    through_values: bool = False,
) -> Tensor:
    """The discounted reward to the end of each episode. Without `next_value`, a cut counts as an end."""
    after = torch.zeros_like(reward) if next_value is None else next_value
    return td_lambda(reward, after, terminated, truncated, gamma, 1.0, through_values=through_values)


def sum_backwards(x: Tensor, decay: Tensor) -> Tensor:
    """`y[t] = x[t] + decay[t] * y[t + 1]`. One operator, so that a trace does not grow with time."""
    if is_differentiated(x) or is_differentiated(decay):
        return recurrence.differentiably(*torch.broadcast_tensors(x, decay.to(x.dtype)))
    y: Tensor = recurrence.sum_backwards(x, decay.to(x.dtype))
    return y
