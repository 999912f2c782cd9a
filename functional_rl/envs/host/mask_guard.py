"""Tells a mask that is empty because its episode has ended from one that is a fault, in an evaluation."""

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.environments import Environments
from functional_rl.spaces import MASK, MASK_RULE, bounds_of, torch_dtype
from functional_rl.tree import Tree


class MaskGuard:
    """Works on the buffers of `envs`, and does nothing unless their observations hold a mask."""

    def __init__(self, envs: Environments) -> None:
        self._out, space, actions = envs._buffers.tensors, envs.observation_space, envs.action_space
        has_mask = isinstance(space, Dict) and MASK in space.spaces
        has_mask &= isinstance(actions, Discrete | MultiDiscrete | MultiBinary)
        has_filler = has_mask and envs._has_filler
        obs: Tree = envs._structure.unflatten(self._out.obs)
        self._filler_masks = tree.leaves(obs[MASK]) if has_filler else []
        # What a compiled agent gives where nothing is allowed, unless that is an action too.
        largest = torch.iinfo(torch_dtype(actions)).max if has_mask else None
        self._no_action = largest if has_mask and np.all(bounds_of(actions)[1] < largest) else None

    def open_filler_rows(self) -> None:
        """Allow everything where the next step only resets the environment, and ignores the action."""
        out = self._out
        for part in self._filler_masks:
            is_filler = (out.terminated | out.truncated) & ~out.started
            part.masked_fill_(is_filler.view(*is_filler.shape, *[1] * (part.ndim - 2)), 1)

    def check_actions(self) -> None:
        """Stop before an action is sent for a mask that allowed none."""
        if self._no_action is not None:
            is_stuck = self._out.action.numpy(force=True) == self._no_action
            if is_stuck.any():
                refuse_stuck(is_stuck.reshape(len(is_stuck), -1).any(1))


def refuse_stuck(is_stuck: Array) -> None:
    """Raise if any member, [P], was allowed no action."""
    if is_stuck.any():
        raise InputError(
            f"in an evaluation, the action mask of the member in row {is_stuck.argmax()} allows no action. "
            f"{MASK_RULE}"
        )
