"""Swap TD3's critic loss: on rewards with outliers, log-cosh stays near the typical one."""

import math

import torch
from gymnasium.spaces import Box
from torch.nn.functional import softplus

import functional_rl as frl


def log_cosh(prediction, target):
    """One member's loss for each row, in a form that cannot overflow."""
    error = prediction - target
    return error + softplus(-2 * error) - math.log(2)


def learned_value(critic_loss):
    space = Box(-1, 1, (1,))
    agent = frl.agents.td3(space, space, hidden=(8,), critic_loss=critic_loss)
    state, step = agent.init(frl.key(0), lr=0.03), frl.jit(agent.train_step)
    # One-step episodes that pay 1, except one in 16 that pays 49: the mean is 4.
    zeros, reward = torch.zeros(2, 16, 1), torch.tensor([1.0] * 15 + [49.0]).expand(2, 16)
    batch = frl.Transition(zeros, zeros, reward, torch.ones(2, 16, dtype=torch.bool), zeros)
    for _ in range(60):
        state = step(state, batch)
    return agent.value(state, zeros[0], zeros[0])[0].item()


squared, robust = learned_value(frl.ops.mse), learned_value(log_cosh)
print(f"the squared error learns {squared:.2f}, and log-cosh learns {robust:.2f}")
assert abs(squared - 4) < 0.1 and abs(robust - 1) < 0.2
