"""`Driver`: the one training loop. It plays the stages, and can stop, save and go on at any step."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.core.protocols import Files, Recorded, Saved
from functional_rl.training.carry import NO_ACTION, Carry
from functional_rl.training.collecting import Collecting, no_action
from functional_rl.training.learning import Learning
from functional_rl.training.overlap import Overlap
from functional_rl.training.schedule import Schedule, Turn
from functional_rl.training.stage_player import Chain, Order, StagePlayer
from functional_rl.transforms.in_place import overwrite, own_copy
from functional_rl.tree import Tree

_CHOOSE, _SIMULATE, _RECORD, _STORE = ("choose",), ("simulate",), ("record",), ("observe", "store")
_COLLECT, _KEEP = _CHOOSE + _SIMULATE + _RECORD, _RECORD + _STORE
_STEP, LEARN = _COLLECT + _STORE, ("sample", "update", "reprioritize")
# A signal waits for the call to end. How the steps are grouped into calls changes no result.
_SECONDS_PER_CALL, _MOST_STEPS = 0.2, 512


class Episodes(NamedTuple):
    """`finished` and `first_fault_step` are as in a `Tally`, and `infos` are columns for the log.

    `signals` has each one's total over the finished episodes, [P].
    """

    finished: NDArray[np.float64]
    first_fault_step: NDArray[np.int64]
    infos: Mapping[str, Sequence[str]]
    signals: Mapping[str, Sequence[float]]


class Compiling(NamedTuple):
    """How the stages are compiled.

    Attributes:
        learns: Whether any update will come due.
        learning_key, collecting_key: Names for all the code in those stages, if it may be kept on disk.
        eagerly: The context of a stage while jit is off.
        may_have_changed: Whether a stage in Python may have changed a value that compiled ones close over.
    """

    learns: bool
    learning_key: object
    collecting_key: object
    eagerly: Callable[[], AbstractContextManager[None]]
    may_have_changed: Callable[[], bool] | None = None


class Driver:
    """Overwrites `carry`. An offline run has no `collecting`. `numbers` name the members in errors.

    `step` counts a member's steps, or offline its updates, and grows by `stride` at a time.
    """

    def __init__(
        self,
        collecting: Collecting | None,
        learning: Learning,
        schedule: Schedule,
        carry: Carry,
        numbers: Sequence[int],
        compiling: Compiling,
        overlap: Overlap | None = None,
    ) -> None:
        self.step, self.stride = 0, schedule.num_envs * (overlap.steps if overlap else 1)
        self.storage, self.schedule, self.is_in_a_block = learning.storage, schedule, False
        self._simulator, self._numbers = collecting and collecting.simulator, numbers
        self.in_python = {**(self._simulator.in_python if self._simulator else {}), **self.storage.in_python}
        self._overlap, self._may_have_changed = overlap, compiling.may_have_changed
        self._is_masked = learning.many.action_mask is not None
        self._steps_per_call, self._has_chosen = 1, False
        # The step up to which all that came due has been played, and up to which metrics are logged.
        self._learned_to = self._logged_to = 0
        self._writers = {name: learning.writer_of(name) for name in carry.metric_sums}
        stages = {name: getattr(learning, name) for name in _STORE + LEARN}
        stages |= {name: getattr(collecting, name) for name in _COLLECT if collecting}
        periodic = [_periodic(index) for index in range(len(schedule.periodic))]
        stages |= {chain[0]: functools.partial(learning.periodic, i) for i, chain in enumerate(periodic)}
        # A block acts with the state from its start, so its result does not depend on timing.
        copies = own_copy({"state": carry.state, "clock": carry.clock}) if overlap else {}
        self._carry, self._acting = carry, carry._replace(**copies)
        # The update comes first, because tracing it hides the C++ compiler's slow first build.
        chains: dict[Chain, tuple[Carry, object]] = (
            {LEARN: (carry, compiling.learning_key)} if compiling.learns else {}
        )
        chains |= dict.fromkeys(periodic, (carry, compiling.learning_key))
        key = compiling.collecting_key
        if overlap:
            chains |= {_COLLECT: (self._acting, key), _STORE: (carry, key)}
        elif self._simulator:
            own = (_KEEP, _CHOOSE, _SIMULATE) if self._simulator.in_python else (_STEP,)
            chains |= dict.fromkeys(own, (carry, key))
        # A storage that keeps its own data is sampled by a call of its own, compiled or not.
        apart = {*self.in_python, *(("sample", "reprioritize") if self.storage.in_python else ())}
        self.stages = StagePlayer(stages, chains, apart, compiling.eagerly)
        if self._simulator and carry.choice:
            # The stage itself, without the microseconds that a new carry takes.
            self._simulate = functools.partial(
                self._simulator.step, carry.world, carry.choice, carry.clock.steps
            )
        lost = carry.outcome.lost if carry.outcome else ()
        self._lacks_rows = torch.ones_like(lost[:, 0]) if isinstance(lost, Tensor) else None

    @property
    def state(self) -> Tree:
        """It is overwritten by the next step. It can be replaced, and then takes effect at once."""
        return self._carry.state

    @state.setter
    def state(self, state: Tree) -> None:
        overwrite(self._carry.state, state)
        self._has_chosen = False

    def refresh(self) -> None:
        """Look again at the Python values that the agent closes over. The very next action obeys them."""
        self.stages.refresh()
        self._has_chosen = False

    def advance(self, stop: int) -> None:
        """Add `stride` to `step`, once or more but not beyond `stop`, and make the updates that come due."""
        if self._overlap:
            self._play_block(self._overlap)
        elif self.in_python:
            self._play_step()
        else:
            self._play_many((stop - self.step) // self.stride)

    def _play_many(self, most: int) -> None:
        """With nothing in Python, one call plays many steps and their updates."""
        count, started = min(self._steps_per_call, most), time.perf_counter()
        order: list[tuple[Chain, int]] = []
        for turn in self.schedule.turns(self.step, count):
            order += [(_STEP, turn.steps if self._simulator else 0), *_learning(turn)]
        self.stages.player(tuple(order))()
        self.step = self._learned_to = self.step + count * self.stride
        self._refuse_faults()
        seconds = time.perf_counter() - started
        if seconds > 2 * _SECONDS_PER_CALL:
            self._steps_per_call = max(1, self._steps_per_call // 2)
        elif count == self._steps_per_call and seconds < _SECONDS_PER_CALL:
            self._steps_per_call = min(2 * count, _MOST_STEPS)

    def _refuse_faults(self) -> None:
        """Compiled code cannot raise. This comes before any log or checkpoint of the steps that it played."""
        if self._simulator and self._carry.tally:
            self._simulator.check(self._carry.world, self._numbers)
            # Reading it waits for a GPU.
            stuck_at = self._carry.tally.first_fault_step[:, NO_ACTION].tolist() if self._is_masked else []
            if any(stuck_at):
                row = next(row for row, step in enumerate(stuck_at) if step)
                raise no_action(self._numbers[row], stuck_at[row])

    def _play_step(self) -> None:
        """After the environments have stepped, one call stores that step, learns and chooses again."""
        player = self.stages.player
        if not self._has_chosen:
            player(((_CHOOSE, 1),))()
            self._has_chosen = True
        self._simulate()
        if self._may_have_changed and self._may_have_changed():
            self.stages.refresh()
        self._note_rows()
        self.step += self.stride
        player(_after_simulating(self._turn_due()))()

    def _play_block(self, overlap: Overlap) -> None:
        """Learn from the earlier blocks while one more is collected. Nothing is in flight afterwards."""
        self.is_in_a_block, carry, player = True, self._carry, self.stages.player
        overwrite(self._acting.state, carry.state)
        calls, learn, collect = self._calls, player(_learning(self._turn_due())), player(((_COLLECT, 1),))

        def one_step() -> Tree:
            collect()
            self._note_rows()
            return own_copy(carry.step)

        block: list[Recorded] = overlap.both(lambda: [one_step() for _ in range(overlap.steps)], learn, calls)
        if self._may_have_changed and self._may_have_changed():
            self.stages.refresh()
        for step in block:
            overwrite(carry.step, step)
            carry.clock.steps.add_(1)
            player(((_STORE, 1),))()
        self.step, self.is_in_a_block = self.step + self.stride, False

    def _note_rows(self) -> None:
        if self._lacks_rows is not None and self._carry.outcome:
            valid, lost = self._carry.outcome.valid, self._carry.outcome.lost
            assert isinstance(lost, Tensor)
            self._lacks_rows &= (lost | ~valid if isinstance(valid, Tensor) else lost).all(1)

    def _turn_due(self) -> Turn:
        turn, self._learned_to = self.schedule.turn(self._learned_to, self.step), self.step
        if self._lacks_rows is not None and (turn.calls or turn.periodic):
            if self._lacks_rows.any():
                raise InputError(
                    "there is nothing to learn from: every step so far has reached a time limit, and the "
                    "simulator gives no last observation there. Return it in info['final_obs']"
                )
            self._lacks_rows = None
        return turn

    @property
    def _calls(self) -> int:
        return self.schedule.due(self._learned_to)

    @property
    def reward_range(self) -> Tensor:
        """Each member's least and greatest reward, if the agent assumes a range."""
        extremes = self._carry.reward_range
        return extremes[extremes.isfinite()] if isinstance(extremes, Tensor) else torch.zeros(0)

    def take_episodes(self) -> Episodes | None:
        """The training episodes that have ended since the last call."""
        self.refresh()
        tally = self._carry.tally
        if not (tally and self._simulator):
            return None
        finished = tally.finished.numpy(force=True).copy()
        tally.finished.zero_()
        infos = self._simulator.take_infos(finished[:, 0])
        signals = {}
        if isinstance(tally.finished_signals, Tensor):
            signals = dict(zip(self._simulator.signals, tally.finished_signals.T.tolist(), strict=True))
            tally.finished_signals.zero_()
        return Episodes(finished, tally.first_fault_step.numpy(force=True), infos, signals)

    def take_metrics(self) -> dict[str, Tensor | None]:
        """Each one's mean since the last look, or else its latest value; None before it has been written."""
        sums, means = self._carry.metric_sums or {}, dict[str, Tensor | None]()
        for name, writer in self._writers.items():
            earlier, now = (
                self.schedule.due(step) if writer is None else step // self.schedule.periodic[writer]
                for step in (self._logged_to, self._learned_to)
            )
            latest = self.state.metrics[name] if now else None
            means[name] = sums[name] / (now - earlier) if now > earlier else latest
            sums[name].zero_()
        self._logged_to = self._learned_to
        return means

    def snapshot(self, files: Files) -> tuple[Tree, Saved]:
        """Tensors and JSON values to go on from, apart from `state`. Bulky data goes to `files` as parts."""
        carry, values = self._carry, {"steps": self.step // self.schedule.num_envs}
        world, own = self._simulator.snapshot(carry.world) if self._simulator else ((), {})
        tally = {name: x.tolist() for name, x in tree.named_leaves(carry.tally).items()}
        sums = {
            "steps": self._learned_to - self._logged_to,
            "sums": tree.map(Tensor.tolist, carry.metric_sums),
        }
        replay = self.storage.snapshot(files)
        tensors = {"carry": carry.memory, "world": world, "rollout": carry.data if replay is None else ()}
        return tensors, {**values, **tally, **own, "metrics": sums, "replay": replay}

    def restore(self, files: Files, fill: Callable[[Tree], Tree], saved: Saved) -> int:
        """The inverse, where `fill(like)` gives the tensors. Return how many episodes were lost."""
        carry, simulator, steps = self._carry, self._simulator, saved["steps"]
        world = simulator.snapshot(carry.world)[0] if simulator else ()
        tensors = {"carry": carry.memory, "world": world, "rollout": () if saved["replay"] else carry.data}
        overwrite(tensors, fill(tensors))
        self.storage.restore(files, saved["replay"])
        self.step, self._has_chosen = steps * self.schedule.num_envs, False
        # An overlapped run has yet to learn from its last block.
        self._learned_to = max(0, self.step - self.stride * bool(self._overlap))
        self._logged_to = self._learned_to - saved["metrics"]["steps"]
        for name, total in (carry.metric_sums or {}).items():
            total.copy_(
                torch.tensor([float(x) for x in saved["metrics"]["sums"].get(name, [0])], dtype=total.dtype)
            )
        self._lacks_rows = None if self._calls else self._lacks_rows
        for clock in (carry.clock, self._acting.clock):
            clock.steps.fill_(steps)
            clock.calls.fill_(self._calls)
        if not (simulator and carry.tally):
            return 0
        for name, column in tree.named_leaves(carry.tally).items():
            column.copy_(torch.tensor(saved[name], dtype=column.dtype))
        lost = simulator.restore(saved, steps)
        for running in tree.leaves((carry.tally.returns, carry.tally.lengths, carry.tally.signals)):
            running[torch.from_numpy(lost).to(running.device)] = 0
        self.storage.end_episodes(carry.data, lost, steps)
        return int(lost.sum())


def _periodic(index: int) -> Chain:
    return (f"periodic {index}",)


def _learning(turn: Turn) -> Order:
    return *((_periodic(index), 1) for index in turn.periodic), (LEARN, turn.calls)


@functools.cache
def _after_simulating(turn: Turn) -> Order:
    return (_KEEP, 1), *_learning(turn), (_CHOOSE, 1)
