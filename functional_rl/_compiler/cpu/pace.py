"""Keeps a tape on one thread while more would only wait for each other, as they do on a busy machine.

A tape gives the same numbers on any number of threads, so this choice by the clock changes no result.
"""

import math
import time
from collections.abc import Callable

import torch

# For less work than this many seconds, a second thread would gain nothing.
_TOO_SHORT_TO_SHARE = 3e-5
# Work this long is not tried on one thread, since waiting is a small part of it.
_TOO_LONG_TO_TRY = 0.03
# Threads may lose this many seconds, net of what they gain, before they get a rest.
_PATIENCE = 0.01
# A rest lasts this many times as long as the loss, which therefore stays a small share of the run.
_REST, _LONGEST_REST = 30, 5.0
# The seconds that threads have lost, and the time at which their rest ends.
_lost, _resting_until = 0.0, 0.0


class Pace:
    """Times one piece of work, which takes about as long in every call."""

    def __init__(self) -> None:
        # The least that it has taken, or could take, on one thread.
        self._alone, self._spent, self._is_measured = math.inf, 0.0, False

    def run(self, work: Callable[[int], None]) -> None:
        """Call `work(threads)`."""
        global _lost, _resting_until
        threads, start = torch.get_num_threads(), time.perf_counter()
        is_trial = (
            not self._is_measured and self._spent > _REST * self._alone and self._alone < _TOO_LONG_TO_TRY
        )
        if is_trial or start < _resting_until or self._alone < _TOO_SHORT_TO_SHARE:
            work(1)
            self._alone, self._is_measured = min(self._alone, time.perf_counter() - start), True
            return
        work(threads)
        seconds = time.perf_counter() - start
        self._alone, self._spent = min(self._alone, threads * seconds), self._spent + seconds
        _lost = max(0.0, _lost + seconds - 1.1 * self._alone)
        if _lost > _PATIENCE:
            _lost, _resting_until = 0.0, start + seconds + min(_REST * _lost, _LONGEST_REST)
