"""A run as three pure functions of one `Carry`: choose actions, store their outcome, and learn.

Everything leads with the members, and each function works on any slice of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Rollout, Transition, present
from functional_rl.data.datasets.mix import DatasetMix
from functional_rl.data.replay import ring
from functional_rl.envs.pure.environment import Outcome
from functional_rl.spaces import MASK_RULE, Actions, check_shape, has_no_choice
from functional_rl.training import acting
from functional_rl.training.acting import ACTING_STREAM, SAMPLING_STREAM, Choice
from functional_rl.tree import Tree


class Tally(NamedTuple):
    """The running episodes' `returns` and `lengths`, [P, N].

    `finished`, [P, 3], holds the number, total return and total length of those that have ended. `spoiled`,
    [P, 3], is 0, or the first step with an observation or a reward that was not finite, and with no legal
    action.
    """

    returns: Tensor
    lengths: Tensor
    finished: Tensor
    spoiled: Tensor


class Clock(NamedTuple):
    """Each is [P]. `steps` counts those of one environment, and `calls` those of `train_step`.

    Actions are uniformly random before the step `uniform_until`. Schedules end at `horizon` member's steps.
    """

    steps: Tensor
    calls: Tensor
    uniform_until: Tensor
    horizon: Tensor


class Carry(NamedTuple):
    """A run. `state` is the population's, `data` its replay or rollout, and `world` its environments."""

    state: Tree
    data: Any
    memory: Tree
    tally: Tally
    clock: Clock
    keys: dict[str, Tensor]
    first_rates: Any = ()
    world: Any = ()


@dataclass(frozen=True)
class Stages:
    """The static side of a run. The options have the meanings that they have in `train`."""

    many: Agent
    actions: Actions
    num_envs: int
    batch_size: int = 256
    rollout_steps: int = 2048
    n_step: int = 1
    priority_alpha: float = 0.6
    priority_beta: float = 0.4
    prior: DatasetMix | None = None

    @property
    def is_on_policy(self) -> bool:
        return self.many.learns_from == "rollouts"

    def start(
        self, state: Tree, keys: Tensor, obs: Tree, *, warmup: int, horizon: int, anneal_lr: bool = False
    ) -> Carry:
        """A carry that still lacks its `data`."""
        shape, zeros = (len(keys), self.num_envs), keys.new_zeros(len(keys))
        streams = {"acting": ACTING_STREAM, "sampling": SAMPLING_STREAM}
        own_keys = {name: random.fold_in(keys, stream) for name, stream in streams.items()}
        returns, finished = (keys.new_zeros(x, dtype=torch.float64) for x in (shape, (len(keys), 3)))
        return Carry(
            state,
            (),
            self.many.init_carry(state, obs, own_keys["acting"]),
            Tally(returns, keys.new_zeros(shape), finished, keys.new_zeros(len(keys), 3)),
            Clock(zeros, zeros.clone(), zeros + -(-warmup // self.num_envs), zeros + horizon),
            own_keys,
            state.settings["lr"].clone() if anneal_lr else (),
        )

    def example(self, choice: Choice) -> Transition:
        """Transitions, [P, N], with the shapes and dtypes of those that are stored."""
        flag = choice.action.new_zeros(choice.action.shape[:2], dtype=torch.bool)
        return _transitions(choice, Outcome(choice.obs, flag.float(), flag, flag))

    def empty_rollout(self, example: Transition) -> Rollout:
        step = Rollout(*example[:6], extras=example.extras, valid=~example.terminated)
        return tree.map(lambda x: torch.stack([x] * self.rollout_steps, 1), step)

    def choose(self, carry: Carry, obs: Tree, started: Tensor) -> Choice:
        """It changes nothing, so a run that is stopped before the outcome can choose again."""
        steps = carry.clock.steps
        keys, uniform = random.fold_in(carry.keys["acting"], steps), steps < carry.clock.uniform_until
        return acting.choose(self.many, self.actions, carry.state, carry.memory, obs, started, keys, uniform)

    def store(
        self,
        carry: Carry,
        choice: Choice,
        outcome: Outcome,
        valid: Tensor | None = None,
        lost: Tensor | None = None,
    ) -> Carry:
        """`valid` is false on the filler steps of environments that reset on the next step.

        `lost` is true at a time limit whose last observation is unknown. That step counts for its episode's
        return, but is not learned from.
        """
        step, state, clock = _transitions(choice, outcome), carry.state, carry.clock
        counted = torch.ones_like(step.terminated) if valid is None else valid
        kept = counted if lost is None else counted & ~lost
        if self.is_on_policy:
            at = ring.members_of(clock.steps), clock.steps % self.rollout_steps
            row = Rollout(*step[:6], extras=step.extras, valid=kept)
            data = tree.map(lambda column, values: ring.put(column, at, values), carry.data, row)
            data = data if lost is None else _cut_before(data, at, lost)
        else:
            data = ring.add(carry.data, step, None if valid is None and lost is None else kept)
            if self.many.observe:
                state = self.many.observe(state, step._replace(weight=kept.float()))
        clock = clock._replace(steps=clock.steps + 1)
        stuck = self.stuck(choice)
        tally = _tallied(carry.tally, choice.obs, outcome, counted, stuck, clock.steps * self.num_envs)
        return carry._replace(state=state, data=data, memory=choice.memory, tally=tally, clock=clock)

    def stuck(self, choice: Choice) -> Tensor:
        """Where the mask allowed no action, [P, N]."""
        if self.many.action_mask:
            return has_no_choice(self.actions, self.many.action_mask(choice.obs))
        return choice.action.new_zeros(choice.action.shape[:2], dtype=torch.bool)

    def learn(self, carry: Carry) -> Carry:
        """One call of `train_step`."""
        carry = self._from_rollout(carry) if self.is_on_policy else self._from_replay(carry)
        return carry._replace(clock=carry.clock._replace(calls=carry.clock.calls + 1))

    def _from_rollout(self, carry: Carry) -> Carry:
        state, many = carry.state, self.many
        if present(carry.first_rates):
            left = 1 - self._progress(carry.clock, before=self.rollout_steps)
            state = state._replace(settings={**state.settings, "lr": carry.first_rates * left.float()})
        state = many.train_step(state, carry.data)
        # Afterwards, so that the update sees its observations as the acting policy did.
        if many.observe:
            rows = tree.map(lambda x: x.flatten(1, 2), carry.data)
            state = many.observe(state, Transition(*rows[:6])._replace(weight=rows.valid.float()))
        return carry._replace(state=state)

    def _from_replay(self, carry: Carry) -> Carry:
        data, many = carry.data, self.many
        keys = random.fold_in(carry.keys["sampling"], carry.clock.calls)
        rows = ring.draw(data, keys, (many.updates_per_call, self.batch_size))
        batch = ring.gather(data, rows, self.n_step, many.sequence_length)
        if present(data.priorities):
            assert many.td_error
            beta = self.priority_beta + (1 - self.priority_beta) * self._progress(carry.clock).clamp(max=1)
            batch = ring.weighted(batch, ring.importance(data, rows, beta.float().view(-1, 1, 1)))
            errors = many.td_error(carry.state, batch)
            check_shape("what td_error returns", errors, rows.shape)
            data = ring.reprioritized(data, rows, ring.priorities_of(errors, self.priority_alpha))
        batch = self.prior.mixed(batch, keys) if self.prior else batch
        return carry._replace(state=many.train_step(carry.state, batch), data=data)

    def _progress(self, clock: Clock, before: int = 0) -> Tensor:
        return ((clock.steps - before) * self.num_envs).double() / clock.horizon


def no_action(member: int, step: int) -> InputError:
    return InputError(f"the action mask of member {member} allowed no action at step {step}. {MASK_RULE}")


def _cut_before(rollout: Rollout, at: tuple[Tensor, Tensor], lost: Tensor) -> Rollout:
    """The step before a lost one becomes the time limit, so that no return reaches across it."""
    # A rollout's first row has none before it, and is itself truncated where it is lost.
    before = at[0], (at[1] - 1).clamp(min=0)
    return rollout._replace(truncated=ring.put(rollout.truncated, before, rollout.truncated[before] | lost))


def _transitions(choice: Choice, outcome: Outcome) -> Transition:
    action = choice.action.to(ring.stored_dtype(choice.action))
    next_obs, reward, terminated, truncated = outcome
    return Transition(
        choice.obs, action, reward.float(), terminated, next_obs, truncated, extras=choice.extras
    )


def _tallied(
    tally: Tally, obs: Tree, outcome: Outcome, counted: Tensor, stuck: Tensor, step: Tensor
) -> Tally:
    returns = tally.returns + torch.where(counted, outcome.reward.double(), 0.0)
    lengths, ended = tally.lengths + counted, outcome.terminated | outcome.truncated
    totals = torch.stack([torch.ones_like(returns), returns, lengths.double()], 1)
    seen = [x.flatten(1).isfinite().all(1) for x in tree.leaves((obs, outcome.next_obs))]
    paid, has_choice = outcome.reward.float().isfinite().all(1), ~(stuck & counted).any(1)
    is_sound = torch.stack([torch.stack(seen).all(0), paid, has_choice], 1)
    return Tally(
        torch.where(ended, 0.0, returns),
        torch.where(ended, 0, lengths),
        tally.finished + torch.where(ended[:, None], totals, 0.0).sum(2),
        torch.where(is_sound | (tally.spoiled > 0), tally.spoiled, step[:, None]),
    )
