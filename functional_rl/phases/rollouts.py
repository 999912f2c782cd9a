"""Assembles an agent that learns from rollouts: it scores a rollout once, and deals it into minibatches."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError, check_count, check_limit
from functional_rl.core.agent import Agent, Cycle
from functional_rl.core.batches import Rollout, Transition, present
from functional_rl.core.settings import declare
from functional_rl.core.state import TrainState
from functional_rl.exploration import Choice, Exploration, choice
from functional_rl.nets.recurrence import Recurrent, with_history
from functional_rl.phases.assembly import from_cycle, in_order
from functional_rl.phases.batches import checked, encoded
from functional_rl.phases.choosing import Value
from functional_rl.phases.critic import state_values
from functional_rl.phases.learner import Learner, Phase
from functional_rl.phases.policies import Policy
from functional_rl.phases.policy_gradient import Advantage, Scored, gae_advantage
from functional_rl.spaces import Actions, Observations, check_shape
from functional_rl.tree import Tree

# A rollout may have any size. `updates_per_call` counts the updates on one of this many rows.
_USUAL_ROWS = 2048
_STATISTICS_STREAM = 0x73746174
# Every epoch's minibatches are dealt at once.
_MOST_EPOCHS, _MOST_ROWS = 1000, 100_000_000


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
    critic_only: Sequence[str] = (),
) -> Agent:
    """Build an agent that learns from rollouts. The policy's network returns `(its output, the state value)`.

    A `train_step` scores the rollout once, and makes `epochs` passes over it, in shuffled minibatches or,
    without `batch_size`, whole. The `update` phases get rows with the fields `obs`, `action`, `log_prob`,
    `advantage`, `value_target` and `valid`; a row that is not valid is padding. For a `frl.nets.recurrent`
    network, what is shuffled is sequences of one environment's steps, as long as the rollout or a minibatch
    allows. The network's statistics, as of a BatchNorm, move once, after the last update. `critic_only` is as
    in `assemble`.
    """
    _check_sizes(epochs, batch_size)
    observations.without(critic_only)
    learner, has_memory = policy.learner, isinstance(policy.learner.network, Recurrent)

    def output(state: TrainState, obs: Tree) -> Any:
        return learner.network.apply(state.variables[learner.name], obs)

    def value(state: TrainState, obs: Tree, action: Tensor | None = None) -> Tensor:
        return state_values(output(state, obs)[1])

    def values(state: TrainState, rollout: Rollout) -> list[Tensor]:
        now, after = (observations.encode(_rows(obs)) for obs in (rollout.obs, rollout.next_obs))
        if has_memory:
            now = with_history(now, _rows(rollout.extras["memory"]))
            # Not yet wiped, since a time limit bootstraps from the episode that it cuts.
            after = with_history(after, output(state, now)[-1])
        return [value(state, obs).view(rollout.reward.shape) for obs in (now, after)]

    @declare(advantage)
    def prepare(state: TrainState, rollout: Rollout) -> tuple[TrainState, Any]:
        rollout = _cut_before_gaps(checked(rollout, Rollout, observations, actions, None))
        needed = {"action", "log_prob", *["memory"] * has_memory}
        if not isinstance(rollout.extras, dict) or not needed <= rollout.extras.keys():
            raise InputError(
                "a rollout needs the extras of agent.explore: the unclipped action and its log_prob"
            )
        rollout, shape = rollout._replace(reward=rollout.reward.float()), rollout.reward.shape
        own_shape = actions.from_env(rollout.action[0]).shape[1:]
        check_shape("the action in extras", rollout.extras["action"], shape, own_shape)
        check_shape("the log_prob in extras", rollout.extras["log_prob"], shape)
        now, after = values(state, rollout)
        gain = advantage(state, rollout, now, after)
        valid = rollout.valid.bool() if present(rollout.valid) else torch.ones_like(gain, dtype=torch.bool)
        scored = Scored(
            rollout.obs, rollout.extras["action"], rollout.extras["log_prob"], gain, gain + now, valid
        )
        rows = _rows(scored)
        rows = (
            _without_filler(rows, rows.valid)._replace(valid=rows.valid) if present(rollout.valid) else rows
        )
        next_key, order_key = random.split(state.key)
        if not has_memory:
            dealt, is_real = _deal(rows, order_key, epochs, batch_size)
            return state._replace(key=next_key), dealt._replace(valid=dealt.valid & is_real)
        length = min(shape[0], batch_size or shape[0])
        sequences = _sequences(rollout, rows, length)
        (dealt, *history), is_real = _deal(sequences, order_key, epochs, batch_size and batch_size // length)
        return state._replace(key=next_key), (
            dealt._replace(valid=dealt.valid & is_real[..., None]),
            *history,
        )

    def encode(minibatch: Any) -> Scored:
        batch: Scored = _rows(minibatch[0]) if has_memory else minibatch
        obs = observations.encode(batch.obs)
        return batch._replace(obs=with_history(obs, *minibatch[1:]) if has_memory else obs)

    def move_statistics(state: TrainState, minibatch: Any) -> TrainState:
        """Not sooner, or later minibatches would see another policy than the one that acted."""
        variables = state.variables[learner.name]
        if not present(variables.buffers):
            return state
        key = random.fold_in(state.key, _STATISTICS_STREAM)
        _, moved = learner.network.apply_train(variables, encode(minibatch).obs, key=key)
        return state._replace(variables={**state.variables, learner.name: moved})

    cycle = Cycle(prepare, in_order(update, encode, steps=1), move_statistics)
    updates = _updates(epochs, batch_size)
    agent = from_cycle(
        observations,
        actions,
        learners,
        policy,
        _recording(exploration),
        cycle,
        updates,
        value,
        has_ratio=True,
    )
    return dataclasses.replace(agent, learns_from="rollouts", critic_only=tuple(critic_only))


def assemble_on_returns(
    observations: Observations,
    actions: Actions,
    learners: Sequence[Learner],
    policy: Policy,
    exploration: Exploration,
    *,
    update: Sequence[Phase],
    returns: Callable[[TrainState, Rollout], Tensor],
    epochs: int = 1,
    batch_size: int | None = None,
    value: Value | None = None,
) -> Agent:
    """Build an agent that learns from rollouts by fixed targets, and may explore in any way.

    `returns(state, rollout)` gives the targets, [T, N], from the rollout as networks see it. The `update`
    phases get each step as a terminated transition whose reward is its target. Padding has a `weight` of 0.
    The rest is as in `assemble_on_policy`.
    """
    _check_sizes(epochs, batch_size)

    @declare(returns)
    def prepare(state: TrainState, rollout: Rollout) -> tuple[TrainState, Any]:
        rollout = _cut_before_gaps(checked(rollout, Rollout, observations, actions, None))
        rows, shape = _rows(rollout._replace(extras=())), rollout.reward.shape
        wanted = returns(
            state, tree.map(lambda x: x.unflatten(0, shape), encoded(rows, observations, actions))
        )
        check_shape("the returns", wanted, shape)
        valid = rows.valid.bool() if present(rows.valid) else torch.ones_like(rows.reward, dtype=torch.bool)
        steps = rows.obs, rows.action, wanted.flatten(), _rows(rollout.extras)
        next_key, order_key = random.split(state.key)
        steps = _without_filler(steps, valid) if present(rows.valid) else steps
        (dealt, valid), is_real = _deal((steps, valid), order_key, epochs, batch_size)
        return state._replace(key=next_key), (*dealt, valid & is_real)

    def encode(minibatch: Any) -> Transition:
        obs, action, wanted, extras, valid = minibatch
        steps = Transition(
            obs, action, wanted, torch.ones_like(valid), obs, weight=valid.float(), extras=extras
        )
        return encoded(steps, observations, actions)

    cycle = Cycle(prepare, in_order(update, encode, steps=1), in_order([], encode, steps=0))
    agent = from_cycle(
        observations, actions, learners, policy, exploration, cycle, _updates(epochs, batch_size), value
    )
    return dataclasses.replace(agent, learns_from="rollouts")


def _check_sizes(epochs: int, batch_size: int | None) -> None:
    check_count("epochs", epochs)
    check_limit("epochs", epochs, _MOST_EPOCHS)
    if batch_size is not None:
        check_count("batch_size", batch_size)
        check_limit("batch_size", batch_size, _MOST_ROWS)


def _updates(epochs: int, batch_size: int | None) -> int:
    return epochs * math.ceil(_USUAL_ROWS / (batch_size or _USUAL_ROWS))


def _rows(steps: tree.T) -> tree.T:
    return tree.map(lambda x: x.flatten(0, 1), steps)


def _cut_before_gaps(rollout: Rollout) -> Rollout:
    """No return may reach across a step that is not valid, as a `Collector` gives for a lost observation."""
    if not present(rollout.valid):
        return rollout
    valid = rollout.valid.bool()
    is_last = torch.cat([valid[:-1] & ~valid[1:], torch.zeros_like(valid[:1])]) & ~rollout.terminated.bool()
    return rollout._replace(truncated=rollout.truncated.bool() | is_last)


def _without_filler(rows: tree.T, valid: Tensor) -> tree.T:
    # Masking a row's loss does not keep its NaN or overflow out of the gradient, so a real row stands in.
    own = torch.arange(len(valid), device=valid.device)
    return tree.take(rows, torch.where(valid, own, valid.long().argmax()))


def _sequences(rollout: Rollout, rows: Scored, length: int) -> tuple[Scored, Tree, Tensor]:
    """Steps that lead with [S, length], the memory that each sequence starts from, and where it is wiped."""
    steps, envs = rollout.reward.shape
    times = torch.arange(-(-steps // length) * length, device=rows.valid.device)

    def cut(x: Tensor) -> Tensor:
        filled = x[times % steps] if steps % length else x
        return filled.transpose(0, 1).unflatten(1, (-1, length)).flatten(0, 1)  # type: ignore[no-any-return]

    scored = tree.map(lambda x: cut(x.unflatten(0, (steps, envs))), rows)
    scored = scored._replace(valid=scored.valid & (times < steps).view(-1, length).repeat(envs, 1))
    ended = cut(rollout.terminated.bool() | rollout.truncated.bool()) | ~scored.valid
    restarts = torch.cat([torch.zeros_like(ended[:, :1]), ended[:, :-1]], 1)
    first = tree.map(lambda x: torch.where(scored.valid[:, :1], cut(x)[:, 0], 0.0), rollout.extras["memory"])
    return scored, first, restarts


def _deal(items: tree.T, key: Tensor, epochs: int, size: int | None) -> tuple[tree.T, Tensor]:
    """Minibatches of `size` items, and which of those count. The others fill an epoch's last minibatch."""
    count = tree.leading_size(items, "a rollout's fields")
    if size is None or size >= count:
        is_real = torch.ones(epochs, count, dtype=torch.bool, device=key.device)
        return tree.map(lambda x: x.expand(epochs, *x.shape), items), is_real
    places = torch.arange(-(-count // size) * size, device=key.device)
    order = random.permutation(random.split(key, epochs), count)[:, places % count].view(-1, size)
    return tree.map(lambda x: x[order], items), (places < count).repeat(epochs).view(-1, size)


def _recording(exploration: Exploration) -> Exploration:
    if not exploration.on_policy:
        raise InputError("policy gradients need actions drawn from the policy; explore with sampled or gsde")

    @declare(exploration)
    def choose(state: TrainState, distribution: Any, carry: Tree, key: Tensor, obs: Tree) -> Choice:
        action, _, carry = choice(exploration, state, distribution, carry, key, obs)
        return action, {"action": action, "log_prob": distribution.log_prob(action)}, carry

    return dataclasses.replace(exploration, choose=choose)
