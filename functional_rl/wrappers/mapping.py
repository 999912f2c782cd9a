"""What the wrappers that change an agent's observations share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from functional_rl.core.agent import Acting, Agent, Cycle
from functional_rl.core.batches import Rollout, Transition
from functional_rl.tree import Tree

Seen = Callable[[Any, Tree], Tree]


def seeing(agent: Agent, seen: Seen) -> Agent:
    """The agent that is shown `seen(state, obs)` everywhere but in `observe`."""

    def on_obs(fn: Any) -> Any:
        return fn and (lambda state, obs, *rest, **named: fn(state, seen(state, obs), *rest, **named))

    td_error, act = agent.td_error, agent.act
    return dataclasses.replace(
        preparing(agent, functools.partial(seen_batch, seen)),
        act=dataclasses.replace(act, greedy=on_obs(act.greedy)) if isinstance(act, Acting) else on_obs(act),
        init_carry=on_obs(agent.init_carry),
        init_memory=on_obs(agent.init_memory),
        value=on_obs(agent.value),
        explore=lambda state, carry, obs, key: agent.explore(state, carry, seen(state, obs), key),
        td_error=td_error and (lambda state, batch: td_error(*seen_batch(seen, state, batch))),
    )


def seen_batch(seen: Seen, state: Any, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, Transition | Rollout):
        return state, batch
    return state, batch._replace(obs=seen(state, batch.obs), next_obs=seen(state, batch.next_obs))


def preparing(agent: Agent, before: Callable[[Any, Any], tuple[Any, Any]]) -> Agent:
    """Run `before(state, batch)` ahead of each `train_step`."""
    step = agent.train_step
    inner = step.prepare if isinstance(step, Cycle) else step

    def first(state: Any, batch: Any) -> Any:
        return inner(*before(state, batch))

    train_step = dataclasses.replace(step, prepare=first) if isinstance(step, Cycle) else first
    return dataclasses.replace(agent, train_step=train_step)
