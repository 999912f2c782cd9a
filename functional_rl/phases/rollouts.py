"""Assembles an on-policy agent: scores a rollout once, then deals it into minibatches."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl.errors import InputError, check_count
from functional_rl.exploration import Choice, Exploration, choice
from functional_rl.phases.assembly import from_cycle, in_order
from functional_rl.phases.batches import checked
from functional_rl.phases.critic import state_values
from functional_rl.phases.learner import Learner, Phase
from functional_rl.phases.policies import Policy
from functional_rl.phases.policy_gradient import Advantage, Scored, gae_advantage
from functional_rl.settings import declare
from functional_rl.spaces import Actions, BoxActions, Observations, check_shape
from functional_rl.tree import Tree
from functional_rl.types import Agent, Cycle, Rollout, TrainState, present

# A rollout may have any size. `updates_per_call` counts the updates on one of this many rows.
_USUAL_ROWS = 2048


def assemble_on_policy(
    observations: Observations,
    actions: Actions,
    learners: Sequence[Learner],
    policy: Policy,
    exploration: Exploration,
    *,
    update: Sequence[Phase],
    advantage: Advantage = gae_advantage,
    epochs: int = 1,
    batch_size: int | None = None,
) -> Agent:
    """Build an agent that learns from rollouts. The policy's network returns `(its output, the state value)`.

    A `train_step` scores the rollout once, and makes `epochs` passes over it, in shuffled minibatches or,
    without `batch_size`, whole. The `update` phases get rows with the fields `obs`, `action`, `log_prob`,
    `advantage`, `value_target` and `valid`; a row that is not valid is padding.
    """
    check_count("epochs", epochs)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    learner = policy.learner

    def value(state: TrainState, obs: Tree, action: Tensor | None = None) -> Tensor:
        return state_values(learner.network.apply(state.variables[learner.name], obs)[1])

    @declare(advantage)
    def prepare(state: TrainState, rollout: Rollout) -> tuple[TrainState, Scored]:
        rollout = checked(rollout, Rollout, observations, actions, None)
        if not isinstance(rollout.extras, dict) or not {"action", "log_prob"} <= rollout.extras.keys():
            raise InputError(
                "a rollout needs the extras of agent.explore: the unclipped action and its log_prob"
            )
        rollout, shape = rollout._replace(reward=rollout.reward.float()), rollout.reward.shape
        own_shape = (actions.size,) if isinstance(actions, BoxActions) else ()
        check_shape("the action in extras", rollout.extras["action"], shape, own_shape)
        check_shape("the log_prob in extras", rollout.extras["log_prob"], shape)
        now, after = (
            value(state, observations.encode(_rows(obs))).view(shape)
            for obs in (rollout.obs, rollout.next_obs)
        )
        gain = advantage(state, rollout, now, after)
        valid = rollout.valid.bool() if present(rollout.valid) else torch.ones_like(gain, dtype=torch.bool)
        scored = Scored(
            rollout.obs, rollout.extras["action"], rollout.extras["log_prob"], gain, gain + now, valid
        )
        rows = _without_filler(_rows(scored)) if present(rollout.valid) else _rows(scored)
        next_key, order_key = random.split(state.key)
        return state._replace(key=next_key), _deal(rows, order_key, epochs, batch_size)

    def encode(batch: Scored) -> Scored:
        return batch._replace(obs=observations.encode(batch.obs))

    cycle = Cycle(prepare, in_order(update, encode, steps=1), in_order([], encode, steps=0))
    updates = epochs * math.ceil(_USUAL_ROWS / (batch_size or _USUAL_ROWS))
    agent = from_cycle(
        observations, actions, learners, policy, _recording(exploration), cycle, updates, value
    )
    return dataclasses.replace(agent, learns_from="rollouts")


def _rows(steps: tree.T) -> tree.T:
    return tree.map(lambda x: x.flatten(0, 1), steps)


def _without_filler(scored: Scored) -> Scored:
    # Masking a row's loss does not keep its NaN or overflow out of the gradient, so a real row stands in.
    own = torch.arange(len(scored.valid), device=scored.valid.device)
    source = torch.where(scored.valid, own, scored.valid.long().argmax())
    return tree.take(scored, source)._replace(valid=scored.valid)


def _deal(scored: Scored, key: Tensor, epochs: int, batch_size: int | None) -> Scored:
    rows = len(scored.valid)
    if batch_size is None or batch_size >= rows:
        return tree.map(lambda x: x.expand(epochs, *x.shape), scored)
    # An epoch's short last minibatch is filled up with rows that do not count.
    places = torch.arange(-(-rows // batch_size) * batch_size, device=key.device)
    order = random.permutation(random.split(key, epochs), rows)[:, places % rows].view(-1, batch_size)
    dealt = tree.map(lambda x: x[order], scored)
    return dealt._replace(valid=dealt.valid & (places < rows).repeat(epochs).view(-1, batch_size))


def _recording(exploration: Exploration) -> Exploration:
    if not exploration.on_policy:
        raise InputError("policy gradients need actions drawn from the policy; explore with sampled or gsde")

    @declare(exploration)
    def choose(state: TrainState, distribution: Any, carry: Tree, key: Tensor, obs: Tree) -> Choice:
        action, _, carry = choice(exploration, state, distribution, carry, key, obs)
        return action, {"action": action, "log_prob": distribution.log_prob(action)}, carry

    return dataclasses.replace(exploration, choose=choose)
