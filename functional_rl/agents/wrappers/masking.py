"""`with_action_masks`: an agent that takes only the actions that its observation allows."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from functional_rl import tree
from functional_rl.agents.wrappers.seeing import seeing
from functional_rl.errors import InputError
from functional_rl.spaces import MASK, actions_of, check_choices, counts_of, has_no_choice, without_entries
from functional_rl.tree import Tree
from functional_rl.types import Acting, Agent, Masked, TrainState, Transition


def with_action_masks(agent: Agent, observation_space: Space[Any]) -> Agent:
    """Make an agent of discrete actions obey the entry `action_mask` of each observation, where 0 forbids.

    `observation_space` is the one that `agent` was built for. If it has no such entry, the new agent takes
    its Dict with that entry added, or else `{"observation": ..., "action_mask": ...}`.
    """
    if agent.action_space is None or not isinstance(agent.act, Acting) or agent.action_mask:
        raise InputError("action masks need an agent from frl.agents or its assemblers, and are applied once")
    actions = actions_of(agent.action_space)
    size = sum(counts_of(actions))
    shape: tuple[int, ...] = (size,)
    if isinstance(observation_space, Dict) and MASK in observation_space.spaces:
        shape = observation_space[MASK].shape or ()
    # With stacked frames, the last one counts.
    if not shape or (math.prod(shape) != size and shape[1:] != (size,)):
        raise InputError(f"an {MASK} for {agent.action_space} has {size} entries, but its shape is {shape}")

    def mask_of(obs: Tree) -> Tensor:
        mask = torch.as_tensor(obs[MASK]) if isinstance(obs, Mapping) and MASK in obs else None
        if mask is None or mask.shape[-len(shape) :] != shape:
            raise InputError(
                f"this agent needs observations with an entry {MASK} of shape [..., {size}]; a run adds "
                "it under action_masks"
            )
        return mask.flatten(-len(shape))[..., -size:] != 0

    def seen(state: TrainState, obs: Tree) -> Masked:
        mask = mask_of(obs).to(state.key.device)
        return Masked(without_entries(obs, observation_space), mask)

    def observe(state: TrainState, rows: Transition) -> Any:
        assert agent.observe
        obs, next_obs = (without_entries(x, observation_space) for x in (rows.obs, rows.next_obs))
        return agent.observe(state, rows._replace(obs=obs, next_obs=next_obs))

    def greedy(state: TrainState, obs: Tree, *memory: Tensor) -> Any:
        masked = seen(state, obs)
        check_choices(actions, masked.mask)
        action, *rest = tree.leaves(inner(state, masked, *memory))
        # Compiled code cannot raise, so it gives an action that the environment will refuse.
        stuck = has_no_choice(actions, masked.mask).view(-1, *[1] * len(actions.shape))
        action = torch.where(stuck, torch.iinfo(action.dtype).max, action)
        return (action, *rest) if memory else action

    def init_carry(state: TrainState, obs: Tree, key: Tensor) -> Tree:
        masked = seen(state, obs)
        check_choices(actions, masked.mask)
        return agent.init_carry(state, masked, key)

    inner = agent.act.greedy
    return dataclasses.replace(
        seeing(agent, seen),
        init_carry=init_carry,
        act=dataclasses.replace(agent.act, greedy=greedy),
        observe=agent.observe and observe,
        action_mask=mask_of,
        critic_only=tuple(name for name in agent.critic_only if name != MASK),
    )
