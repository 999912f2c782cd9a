"""The stages that meet the environments: choose, simulate and record."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Transition, stored_dtype
from functional_rl.core.protocols import Choice, Recorded, Simulated, Simulator
from functional_rl.spaces import MASK_RULE, Actions
from functional_rl.training import acting
from functional_rl.training.carry import Carry, Tally
from functional_rl.tree import Tree


@dataclass(frozen=True)
class Collecting:
    many: Agent
    actions: Actions
    simulator: Simulator

    def __post_init__(self) -> None:
        lacking = [name for name in self.many.signals if name not in self.simulator.signals]
        if lacking:
            raise InputError(
                f"the agent needs the signal {lacking[0]!r}; pass signals=agent.signals to the environments"
            )

    def start(self, carry: Carry, world: Tree, warmup: int = 0) -> Carry:
        """The carry in its first world. Its first `warmup` member's steps are uniformly random."""
        obs, started = self.simulator.shown(world)
        envs, clock = started.shape[1], carry.clock
        return carry._replace(
            world=world,
            memory=self.many.init_carry(carry.state, obs, carry.keys["acting"]),
            tally=first_tally(started, len(self.simulator.signals)),
            clock=clock._replace(uniform_until=clock.uniform_until + -(-warmup // envs)),
        )

    def choose(self, carry: Carry) -> Carry:
        """It sets only `choice`, so a run that is stopped before the outcome can choose again."""
        steps, (obs, started) = carry.clock.steps, self.simulator.shown(carry.world)
        keys, uniform = random.fold_in(carry.keys["acting"], steps), steps < carry.clock.uniform_until
        state, memory = carry.state, carry.memory
        choice = acting.choose(self.many, self.actions, state, memory, obs, started, keys, uniform)
        return carry._replace(choice=choice)

    def simulate(self, carry: Carry) -> Carry:
        assert carry.choice
        world, outcome = self.simulator.step(carry.world, carry.choice, carry.clock.steps)
        return carry._replace(world=world, outcome=outcome)

    def record(self, carry: Carry) -> Carry:
        choice, outcome, clock = carry.choice, carry.outcome, carry.clock
        assert choice and outcome and carry.tally
        step, kept = _transitions(choice, outcome, self.simulator.signals), outcome.valid
        counted = kept if isinstance(kept, Tensor) else torch.ones_like(step.terminated)
        if isinstance(outcome.lost, Tensor):
            kept = counted & ~outcome.lost
        if isinstance(carry.reward_range, Tensor):
            carry = carry._replace(reward_range=_widened(carry.reward_range, step.reward, counted))
        assert carry.tally
        tally = _tallied(carry.tally, choice, outcome, counted, (clock.steps + 1) * counted.shape[1])
        return carry._replace(
            step=Recorded(step, kept, outcome.lost),
            memory=choice.memory,
            tally=tally,
            clock=clock._replace(steps=clock.steps + 1),
        )


def first_tally(started: Tensor, signals: int) -> Tally:
    returns, finished = (
        started.new_zeros(len(started), n, dtype=torch.float64) for n in (started.shape[1], 3)
    )
    tally = Tally(returns, returns.long(), finished, finished.long())
    running = returns.new_zeros(*returns.shape, signals)
    return tally._replace(signals=running, finished_signals=running.sum(1)) if signals else tally


def example_of(choice: Choice, signals: Sequence[str]) -> Transition:
    """Transitions, [P, N], with the shapes and dtypes of those that are stored."""
    flag = choice.action.new_zeros(choice.action.shape[:2], dtype=torch.bool)
    zeros = flag.new_zeros(*flag.shape, len(signals), dtype=torch.float32)
    return _transitions(choice, Simulated(choice.obs, flag.float(), flag, flag, zeros), signals)


def no_action(member: int, step: int) -> InputError:
    return InputError(f"the action mask of member {member} allowed no action at step {step}. {MASK_RULE}")


def _transitions(choice: Choice, outcome: Simulated, names: Sequence[str]) -> Transition:
    columns = outcome.signals.unbind(-1) if isinstance(outcome.signals, Tensor) else ()
    return Transition(
        choice.obs,
        choice.action.to(stored_dtype(choice.action)),
        outcome.reward.float(),
        outcome.terminated,
        outcome.next_obs,
        outcome.truncated,
        extras=choice.extras,
        signals=dict(sorted(zip(names, columns, strict=True))) or (),
    )


def _widened(extremes: Tensor, reward: Tensor, counted: Tensor) -> Tensor:
    is_known = counted & reward.isfinite()
    least = torch.where(is_known, reward, torch.inf).amin(1).minimum(extremes[:, 0])
    return torch.stack([least, torch.where(is_known, reward, -torch.inf).amax(1).maximum(extremes[:, 1])], 1)


def _tallied(tally: Tally, choice: Choice, outcome: Simulated, counted: Tensor, step: Tensor) -> Tally:
    returns = tally.returns + torch.where(counted, outcome.reward.double(), 0.0)
    lengths, ended = tally.lengths + counted, outcome.terminated | outcome.truncated
    totals = torch.stack([torch.ones_like(returns), returns, lengths.double()], 1)
    paid = outcome.reward.float().isfinite().all(1)
    if isinstance(outcome.signals, Tensor):
        paid = paid & outcome.signals.flatten(1).isfinite().all(1)
    floats = [x for x in tree.leaves((choice.obs, outcome.next_obs)) if x.is_floating_point()]
    seen = torch.stack([torch.ones_like(paid), *(x.flatten(1).isfinite().all(1) for x in floats)]).all(0)
    stuck = choice.stuck & counted if isinstance(choice.stuck, Tensor) else torch.zeros_like(counted)
    is_sound, faults = torch.stack([seen, paid, ~stuck.any(1)], 1), tally.first_fault_step
    if isinstance(outcome.signals, Tensor):
        assert isinstance(tally.signals, Tensor) and isinstance(tally.finished_signals, Tensor)
        sums = tally.signals + torch.where(counted[..., None], outcome.signals.double(), 0.0)
        finished = torch.where(ended[..., None], sums, 0.0).sum(1) + tally.finished_signals
        tally = tally._replace(signals=torch.where(ended[..., None], 0.0, sums), finished_signals=finished)
    return tally._replace(
        returns=torch.where(ended, 0.0, returns),
        lengths=torch.where(ended, 0, lengths),
        finished=tally.finished + torch.where(ended[:, None], totals, 0.0).sum(2),
        first_fault_step=torch.where(is_sound | (faults > 0), faults, step[:, None]),
    )
