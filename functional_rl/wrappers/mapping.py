"""What wrappers are made from. Only these functions know where an agent takes observations and batches."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from functional_rl.core.agent import Agent, BeforeStep, Update, as_acting, as_step
from functional_rl.core.batches import Rollout, Transition
from functional_rl.core.pure_replay import Periodic, ReplayView
from functional_rl.tree import Tree

R = TypeVar("R")
# (state, observations or a batch) -> what the inner agent is shown in their place.
Convert = Callable[[Tree, Tree], Tree]


def map_observations(agent: Agent, seen: Convert, *, train: BeforeStep | None = None) -> Agent:
    """The agent that is shown `seen(state, obs)` in place of every observation.

    `train` is as in `map_batches`.
    """

    def on_obs(fn: Callable[..., R]) -> Callable[..., R]:
        return lambda state, obs, *rest, **named: fn(state, seen(state, obs), *rest, **named)

    def convert(state: Tree, batch: Tree) -> Tree:
        return seen_batch(seen, state, batch)

    act, observe = as_acting(agent), agent.observe
    return dataclasses.replace(
        map_batches(agent, convert, train=train),
        act=dataclasses.replace(act, greedy=on_obs(act.greedy)),
        init_carry=on_obs(agent.init_carry),
        init_memory=agent.init_memory and on_obs(agent.init_memory),
        value=agent.value and on_obs(agent.value),
        explore=lambda state, carry, obs, key: agent.explore(state, carry, seen(state, obs), key),
        observe=observe and (lambda state, rows: observe(state, convert(state, rows))),
    )


def seen_batch(seen: Convert, state: Tree, batch: Tree) -> Tree:
    """A batch of another kind is left for the agent to refuse."""
    if not isinstance(batch, Transition | Rollout):
        return batch
    return batch._replace(obs=seen(state, batch.obs), next_obs=seen(state, batch.next_obs))


def map_batches(agent: Agent, convert: Convert, *, train: BeforeStep | None = None) -> Agent:
    """The agent that trains on `convert(state, batch)`, and has it in priorities and periodic stages too.

    `train(state, batch) -> (state, batch)` takes its place in `train_step`, for a wrapper that learns there.
    """

    def converted(state: Tree, batch: Tree) -> tuple[Tree, Tree]:
        return state, convert(state, batch)

    def on_rows(stage: Periodic) -> Periodic:
        def run(state: Tree, replay: ReplayView, key: Tensor) -> Tree:
            return stage.run(state, replay.mapped(lambda rows: convert(state, rows)), key)

        return stage._replace(run=run)

    td_error = agent.td_error
    return dataclasses.replace(
        agent,
        train_step=as_step(agent)._preceded(train or converted),
        td_error=td_error and (lambda state, batch: td_error(*converted(state, batch))),
        periodic=tuple(map(on_rows, agent.periodic)),
    )


def map_updates(agent: Agent, wrap: Callable[[Update], Update]) -> Agent:
    """The agent whose `train_step` calls `wrap(update)` in place of each `update(state, minibatch)`."""
    return dataclasses.replace(agent, train_step=as_step(agent)._wrapped(wrap))


def observing(agent: Agent, first: Callable[[Tree, Transition], Tree]) -> Agent:
    """The agent whose `observe` starts with `first(state, rows) -> state`."""
    then = agent.observe
    return dataclasses.replace(
        agent, observe=(lambda state, rows: then(first(state, rows), rows)) if then else first
    )
