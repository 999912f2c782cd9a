"""Collects in a thread while the caller learns."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from functional_rl._base.errors import Interrupted
from functional_rl.transforms.jit import jit_is_disabled

T = TypeVar("T")
# Python's own 5 ms would keep a simulator that has answered waiting for the update to yield.
_SWITCH_SECONDS = 1e-4
# After a signal, a block gets at least this long to end.
_SECONDS_TO_FINISH = 2.0


class Overlap(NamedTuple):
    """A block has this many `steps` of every environment.

    The global generators are the environments' during a step. So `must_take_turns(calls)` says whether
    learning could touch them after so many calls of `train_step`.
    """

    steps: int
    must_take_turns: Callable[[int], bool]
    is_interrupted: Callable[[], bool]

    def both(self, collect: Callable[[], T], learn: Callable[[], object], calls: int) -> T:
        if jit_is_disabled():
            # An eager module cannot run in two threads at once.
            block = collect()
            learn()
            return block
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            pending = _in_a_thread(collect)
            if self.must_take_turns(calls):
                self._awaited(pending)
            learn()
            return self._awaited(pending)
        finally:
            sys.setswitchinterval(usual)

    def _awaited(self, pending: Future[T]) -> T:
        while not wait([pending], _SECONDS_TO_FINISH).done:
            if self.is_interrupted() and not wait([pending], _SECONDS_TO_FINISH).done:
                raise Interrupted
        return pending.result()


def _in_a_thread(work: Callable[[], T]) -> Future[T]:
    """An executor's thread would keep the process alive if a step were stuck."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
