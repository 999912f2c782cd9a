"""`assemble`: turns learners and lists of phases into an `Agent`."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError, check_count, check_limit
from functional_rl.core import settings
from functional_rl.core.agent import Acting, Agent, Cycle
from functional_rl.core.batches import Transition
from functional_rl.core.state import TrainState
from functional_rl.exploration import Exploration
from functional_rl.nets.modules import refusing_shared_modules
from functional_rl.phases.batches import checked, encoded
from functional_rl.phases.choosing import Choosing, Value
from functional_rl.phases.learner import Learner, Phase, own_clip
from functional_rl.phases.misreading import check_networks
from functional_rl.phases.policies import Policy
from functional_rl.spaces import Actions, Observations

_LONGEST_SEQUENCE = 10_000
# The minibatches of one call are all drawn at once.
_MOST_UPDATES = 10_000


def assemble(
    observations: Observations,
    actions: Actions,
    learners: Sequence[Learner],
    policy: Policy,
    exploration: Exploration,
    *,
    update: Sequence[Phase],
    finish: Sequence[Phase] = (),
    updates_per_call: int = 1,
    td_error: Callable[[TrainState, Transition, Tensor], Tensor] | None = None,
    value: Value | None = None,
    sequence_length: int = 0,
    critic_only: Sequence[str] = (),
) -> Agent:
    """Build an agent that learns from transitions.

    Its `train_step` runs the `update` phases on each of `updates_per_call` minibatches, then the
    `finish` phases on the last. Its settings and metrics are those that its parts declare.
    `td_error` and `value` see one minibatch as phases do, and become the agent's. With a `sequence_length`,
    a minibatch leads with [B, that many steps], and its `weight` is 0 beyond the last step that is stored.
    `critic_only` names the entries of a Dict that the policy's network is `frl.nets.blind` to.
    """

    def prepare(state: TrainState, batch: Transition) -> tuple[TrainState, Transition]:
        return state, checked(batch, Transition, observations, actions, updates_per_call, sequence_length)

    def encode(minibatch: Transition) -> Transition:
        if not sequence_length:
            return encoded(minibatch, observations, actions)
        rows = encoded(tree.map(lambda x: x.flatten(0, 1), minibatch), observations, actions)
        return tree.map(lambda x: x.unflatten(0, (-1, sequence_length)), rows)

    def errors(state: TrainState, batch: Transition) -> Tensor:
        assert td_error is not None
        rows = tree.map(lambda x: x.flatten(0, 1), prepare(state, batch)[1])
        return td_error(state, encode(rows), random.fold_in(state.key, 0)).view(updates_per_call, -1)

    check_count("updates_per_call", updates_per_call)
    check_limit("the updates in one call, such as policy_delay,", updates_per_call, _MOST_UPDATES)
    check_count("sequence_length", sequence_length, 0)
    check_limit(
        "the steps of a sequence, sequence_length with any burn_in,", sequence_length, _LONGEST_SEQUENCE
    )
    observations.without(critic_only)
    cycle = Cycle(prepare, in_order(update, encode, steps=1), in_order(finish, encode, steps=0))
    agent = from_cycle(observations, actions, learners, policy, exploration, cycle, updates_per_call, value)
    return dataclasses.replace(
        agent,
        td_error=errors if td_error else None,
        sequence_length=sequence_length,
        critic_only=tuple(critic_only),
    )


def in_order(
    phases: Sequence[Phase], encode: Callable[[Any], Any], *, steps: int
) -> Callable[[TrainState, Any], TrainState]:
    """Run phases one after another, each with its own key, and add `steps` to the counter."""

    @settings.declare(*phases)
    def run(state: TrainState, minibatch: Any) -> TrainState:
        if phases:
            batch = encode(minibatch)
            next_key, *keys = random.split(state.key, len(phases) + 1)
            for phase, key in zip(phases, keys, strict=True):
                state = phase(state, batch, key)
            state = state._replace(key=next_key)
        return state._replace(step=state.step + steps) if steps else state

    return run


def from_cycle(
    observations: Observations,
    actions: Actions,
    learners: Sequence[Learner],
    policy: Policy,
    exploration: Exploration,
    cycle: Cycle,
    updates_per_call: int,
    value: Value | None,
    *,
    has_ratio: bool = False,
) -> Agent:
    """Add `init` and acting to a `train_step`. With `has_ratio`, that compares old and new probabilities."""
    parts = cycle.prepare, cycle.update, cycle.finish, exploration
    brought = cast("Sequence[Learner]", settings.declared(*parts).learners)
    learners = [*learners, *(x for x in brought if not any(x is listed for listed in learners))]
    if len({learner.name for learner in learners}) < len(learners):
        raise InputError(f"learners need distinct names, got {[learner.name for learner in learners]}")
    declared = settings.declared(*_with_own_clips(learners), *parts)
    check_networks(observations, actions, learners, policy, has_ratio=has_ratio)

    def init(key: Tensor, **given: Any) -> TrainState:
        values = settings.resolve(declared.settings, given)
        state_key, *keys = random.split(key, len(learners) + 1)
        if key.ndim != 1:
            raise InputError(
                f"an agent takes one key, got shape {list(key.shape)}; use frl.population for several"
            )
        with refusing_shared_modules():
            variables = {x.name: x.network.init(k) for x, k in zip(learners, keys, strict=True)}
        return TrainState(
            variables=variables,
            targets={x.name: tree.map(Tensor.clone, variables[x.name]) for x in learners if x.has_target},
            optimizers={x.name: x.init_optimizer(variables[x.name]) for x in learners},
            settings={name: value.to(key.device) for name, value in values.items()},
            key=state_key.clone(),
            step=torch.zeros((), dtype=torch.int64, device=key.device),
            metrics={
                name: torch.zeros((), dtype=torch.float32, device=key.device) for name in declared.metrics
            },
            extras={
                name: tree.map(
                    lambda x: torch.as_tensor(x, device=key.device),
                    first(random.fold_in(key, zlib.crc32(name.encode()))),
                )
                for name, first in declared.extras.items()
            },
        )

    acting = Choosing(observations, actions, policy, exploration, value)
    return Agent(
        init,
        cycle,
        Acting(acting.greedy, acting.explore, acting.init_carry),
        acting.explore,
        updates_per_call,
        declared.settings,
        acting.init_carry,
        value=acting.estimate if value else None,
        action_space=actions.space,
        init_memory=acting.init_memory if acting.has_memory else None,
        signals=declared.signals,
    )


def _with_own_clips(learners: Sequence[Learner]) -> list[object]:
    """What the learners declare. The last clip keeps the plain name, and each that differs gets its own."""
    clips = {x.name: x.declared.settings["max_grad_norm"] for x in learners if x.max_grad_norm is not None}
    if not clips:
        return list(learners)
    *_, last = clips.values()
    own = {own_clip(x): clips[x.name] for x in learners if clips.get(x.name, last) != last}
    shared = [dataclasses.replace(x, max_grad_norm=last.default) if x.name in clips else x for x in learners]
    return [*shared, settings.declare(**own)(lambda: None)]  # type: ignore[arg-type]
