"""`population`: P independent runs of an agent as one agent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import tree
from functional_rl.errors import InputError
from functional_rl.tree import Tree
from functional_rl.types import Agent, Cycle


def population(agent: Agent) -> Agent:
    """Return an agent whose every argument and result gains a leading axis of P members.

    `init(keys, **settings)` takes P keys, and for each setting one number or P of them. A member
    is the run it would have been alone: it depends on its own key, settings and data only.
    """

    def init(keys: Tensor, **settings: Any) -> Tree:
        if not isinstance(keys, Tensor) or keys.ndim < 2 or len(keys) == 0:
            raise InputError("a population takes one key per member, [P, 2]; use frl.split(key, P)")
        columns = {name: _per_member(name, value, len(keys)) for name, value in settings.items()}
        # A loop, because a module's own initialisation cannot run under vmap.
        return tree.stack(
            [agent.init(key, **{name: c[i] for name, c in columns.items()}) for i, key in enumerate(keys)]
        )

    def act(state: Tree, obs: Tree, key: Tensor | None = None) -> Tensor:
        action: Tensor = _over_members(agent.act)(state, obs, key)
        return action

    step = agent.train_step
    return dataclasses.replace(
        agent,
        init=init,
        train_step=(
            Cycle(*map(_over_members, (step.prepare, step.update, step.finish)), axis=step.axis + 1)
            if isinstance(step, Cycle)
            else _over_members(step)
        ),
        act=act,
        explore=_over_members(agent.explore),
        init_carry=_over_members(agent.init_carry),
        observe=agent.observe and _over_members(agent.observe),
        td_error=agent.td_error and _over_members(agent.td_error),
    )


def _per_member(name: str, value: Any, size: int) -> list[Any]:
    values = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    if values.ndim == 0:
        return [values.item()] * size
    if len(values) != size:
        raise InputError(f"{name} has {len(values)} values for {size} members; give one value or {size}")
    return list(values.tolist())


def _over_members(fn: Callable[..., Any]) -> Callable[..., Any]:
    mapped = tree.vmap(fn)

    def call(state: Tree, *rest: Tree) -> Any:
        size = tree.leading_size(state, "the leaves of a population's state")
        rest = tree.map(torch.as_tensor, rest)
        for leaf in tree.leaves(rest):
            if leaf.shape[:1] != (size,):
                raise InputError(
                    f"a population of {size} needs every argument to lead with [{size}], got {list(leaf.shape)}"
                )
        return mapped(state, *rest)

    return call
