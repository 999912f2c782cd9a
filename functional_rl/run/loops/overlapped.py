"""The off-policy loop, with environments that step while the update runs."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from functional_rl.run.loops.common import Start
from functional_rl.run.loops.off_policy import OffPolicyLoop
from functional_rl.run.signals import Interrupted
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.transforms.jit import jit_is_disabled
from functional_rl.tree import Tree

# Python's own 5 ms would keep a simulator that has answered waiting for the update to yield.
_SWITCH_SECONDS = 1e-4
# After a signal, a block gets at least this long to end.
_SECONDS_TO_FINISH = 2.0


class OverlappedLoop(OffPolicyLoop):
    """Collects a block of `overlap` steps in a thread, and meanwhile learns from the blocks before it.

    A whole block acts with the state from its start, and nothing is in flight between blocks. The
    result therefore does not depend on timing, and a checkpoint can be taken after any block.
    """

    # The thread still reads the state that the update has been given.
    donates = False

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.stride *= self.options.overlap
        self._signals, self.is_in_a_block = start.signals, False

    def advance(self, stop: int) -> None:
        acting, collected, self.is_in_a_block = self.state, self.step, True

        def block() -> list[Any]:
            return [self.collect(acting) for _ in range(self.options.overlap)]

        if jit_is_disabled():
            # An eager module cannot run in two threads at once.
            steps = block()
            self.learn_up_to(collected)
        else:
            usual = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                pending = _in_a_thread(block)
                if self._must_take_turns():
                    self._awaited(pending)
                self.learn_up_to(collected)
                steps = self._awaited(pending)
            finally:
                sys.setswitchinterval(usual)
        for step in steps:
            self.store(*step)
        self.is_in_a_block = False

    def _must_take_turns(self) -> bool:
        """The global generators are the environments' during a step, so learning must not touch them then.

        Tracing the first update does, and a user's replay that samples in Python may.
        """
        samples_in_python = self.options.replay and not getattr(self.replay, "compiles", True)
        return self.collector.envs._runs_users_code and bool(samples_in_python or not self.calls)

    def _awaited(self, pending: Future[list[Any]]) -> list[Any]:
        while not wait([pending], _SECONDS_TO_FINISH).done:
            if self._signals.pending and not wait([pending], _SECONDS_TO_FINISH).done:
                raise Interrupted
        return pending.result()

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        lost = super().restore(store, fill, values)
        self.calls = self.calls_due(self.step - self.stride)
        return lost


def _in_a_thread(work: Callable[[], list[Any]]) -> Future[list[Any]]:
    """An executor's thread would keep the process alive if a step were stuck."""
    future: Future[list[Any]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
