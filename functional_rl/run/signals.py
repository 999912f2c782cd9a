"""`Interruptions`: holds SIGTERM and Ctrl-C back until the run can be saved."""

import os
import signal
import threading
from typing import Any, Self


class Interruptions:
    """While `holding`, the first signal only sets `pending`. Otherwise it stops the run at once.

    Enter it before environment workers are forked: they then ignore both signals, and can still
    be asked for their state. A handler that the user had set is called when the run stops.
    """

    def __init__(self) -> None:
        self.holding, self.pending = False, 0
        self._process = os.getpid()

    def __enter__(self) -> Self:
        wanted = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        self._previous = {number: signal.signal(number, self._receive) for number in wanted}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, frame: Any) -> None:
        # A scheduler may send SIGTERM twice; only a second Ctrl-C means that someone cannot wait.
        if os.getpid() == self._process:
            impatient, self.pending = self.pending == number == signal.SIGINT, number
            if impatient or not self.holding:
                self.stop()

    def stop(self) -> None:
        """Pass the pending signal on, and raise what it stands for."""
        if callable(handler := self._previous.get(signal.Signals(self.pending))):
            handler(self.pending, None)
        raise KeyboardInterrupt if self.pending == signal.SIGINT else SystemExit(128 + self.pending)
