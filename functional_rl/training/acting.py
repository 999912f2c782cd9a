"""How a population picks its actions while it collects, whatever kind of environment it is in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from functional_rl import random, tree
from functional_rl.core.agent import Agent
from functional_rl.core.batches import present
from functional_rl.core.protocols import Choice
from functional_rl.spaces import Actions, has_no_choice, sample_allowed, torch_dtype, with_open_masks
from functional_rl.tree import Tree

# Each use of a member's key has its own stream.
ACTING_STREAM, SAMPLING_STREAM, EVOLUTION_STREAM, WORLD_STREAM, EVALUATION_STREAM = 1, 2, 3, 4, 5


def choose(
    many: Agent,
    actions: Actions,
    state: Tree,
    memory: Tree,
    obs: Tree,
    started: Tensor,
    keys: Tensor,
    uniform: Tensor,
) -> Choice:
    """Explore with this step's `keys`, or act at random where `uniform`, [P], is true."""
    memory_keys, noise_keys, uniform_keys = random.split(keys, 3).unbind(1)
    # Only new episodes use the result, and the empty mask of a filler row must not be refused.
    fresh = many.init_carry(state, with_open_masks(obs, ~started) if many.action_mask else obs, memory_keys)
    memory = tree.map(lambda new, old: where(started, new, old), fresh, memory)
    action, extras, memory = many.explore(state, memory, obs, noise_keys)
    mask = many.action_mask and many.action_mask(obs)
    if mask is not None:
        anywhere = tree.vmap(functools.partial(sample_allowed, actions))(uniform_keys, mask)
    else:
        anywhere = tree.vmap(lambda key: actions.sample(key, started.shape[1]))(uniform_keys)
    action = usable(where(uniform, anywhere, action), actions.space)
    return Choice(obs, action, extras, memory, () if mask is None else has_no_choice(actions, mask))


def greedy(
    act: Callable[..., Any], state: Tree, obs: Tree, memory: Tree, started: Tensor
) -> tuple[Tensor, Tree]:
    """The actions, and the next memory. That is `()` for an agent without one."""
    if not present(memory):
        return act(state, obs), ()
    return act(state, obs, memory=where(started, torch.zeros_like(memory), memory))  # type: ignore[no-any-return]


def usable(action: Tensor, space: Space[object]) -> Tensor:
    """In the space's dtype. NaN, which can crash a simulator, becomes the valid action nearest to zero."""
    if isinstance(space, Box) and action.is_floating_point():
        neutral = torch.tensor(space.low.clip(0, None).clip(None, space.high), device=action.device)
        action = torch.where(action.isfinite(), action, neutral)
    return action.to(torch_dtype(space))


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """As `torch.where`, for a condition over the leading axes."""
    return torch.where(
        condition.reshape(*condition.shape, *[1] * (chosen.ndim - condition.ndim)), chosen, otherwise
    )
