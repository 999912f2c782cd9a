"""`Carry`: all the tensors of a run. Every stage is a function from one carry to the next."""

from typing import NamedTuple

from torch import Tensor

from functional_rl import random
from functional_rl.core.protocols import Absent, Choice, Recorded, Simulated
from functional_rl.training.acting import ACTING_STREAM, SAMPLING_STREAM
from functional_rl.tree import Tree

# The columns of a tally's `first_fault_step`.
BAD_OBSERVATION, BAD_REWARD, NO_ACTION = range(3)


class Tally(NamedTuple):
    """The running episodes' `returns` and `lengths`, [P, N].

    `finished`, [P, 3], holds the number, total return and total length of those that have ended.
    `first_fault_step`, [P, 3], is 0 for each kind of fault that has not happened. `signals`, [P, N, S],
    and `finished_signals`, [P, S], are sums like those of the returns.
    """

    returns: Tensor
    lengths: Tensor
    finished: Tensor
    first_fault_step: Tensor
    signals: Tensor | Absent = ()
    finished_signals: Tensor | Absent = ()


class Clock(NamedTuple):
    """Each is [P]. `steps` counts those of one environment, and `calls` those of `train_step`.

    Actions are uniformly random before the step `uniform_until`. Schedules end at `horizon` member's steps.
    """

    steps: Tensor
    calls: Tensor
    uniform_until: Tensor
    horizon: Tensor


class Drawn(NamedTuple):
    """A batch, with the rows that it came from and their TD errors where a storage wants them."""

    batch: Tree
    rows: Tree = ()
    errors: Tensor | Absent = ()


class Carry(NamedTuple):
    """Everything leads with the members.

    Attributes:
        state: The population's.
        data: The storage's tensors, such as a replay or a rollout.
        memory: What the exploration remembers.
        first_rates: The learning rates at the start, if they are annealed.
        world: The simulator's tensors.
        reward_range: The least and the greatest reward so far, [P, 2], if the agent assumes a range.
        metric_sums: The state's metrics, summed over their writes since they were last logged.
        choice, outcome, step, drawn: What one stage hands to a later one. Each is absent between two calls,
            unless the two stages are in different calls.
    """

    state: Tree
    clock: Clock
    keys: dict[str, Tensor]
    data: Tree = ()
    memory: Tree = ()
    tally: Tally | Absent = ()
    first_rates: Tensor | Absent = ()
    world: Tree = ()
    reward_range: Tensor | Absent = ()
    metric_sums: dict[str, Tensor] | Absent = ()
    choice: Choice | Absent = ()
    outcome: Simulated | Absent = ()
    step: Recorded | Absent = ()
    drawn: Drawn | Absent = ()

    @classmethod
    def first(cls, state: Tree, keys: Tensor, *, horizon: int = 1, anneal_lr: bool = False) -> "Carry":
        """One that still lacks a world and data."""
        zeros = keys.new_zeros(len(keys))
        streams = {"acting": ACTING_STREAM, "sampling": SAMPLING_STREAM}
        return cls(
            state,
            Clock(zeros, zeros.clone(), zeros.clone(), zeros + horizon),
            {name: random.fold_in(keys, stream) for name, stream in streams.items()},
            first_rates=state.settings["lr"].clone() if anneal_lr else (),
        )

    def between_calls(self) -> "Carry":
        return self._replace(choice=(), outcome=(), step=(), drawn=())
