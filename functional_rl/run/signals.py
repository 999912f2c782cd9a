"""`Interruptions`: holds SIGTERM and Ctrl-C back until the run can be saved."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

from functional_rl._base.errors import Interrupted


class Interruptions:
    """While `holding`, the first signal sets `pending`, and raises `Interrupted` if `can_break()`.

    Otherwise it stops the run at once. A handler that the user had set is called when the run stops.
    """

    def __init__(self) -> None:
        self.holding, self.pending = False, 0
        self.can_break: Callable[[], bool] = lambda: False
        self._process = os.getpid()

    def __enter__(self) -> Self:
        wanted = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        self._previous = {number: signal.getsignal(number) for number in wanted}
        self.listen()
        return self

    def listen(self) -> None:
        """Take the signals, also from a library that has set handlers of its own since."""
        for number in self._previous:
            signal.signal(number, self._receive)

    def __exit__(self, *error: object) -> None:
        self.can_break = lambda: False  # It holds the run, which holds this.
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, frame: Any) -> None:
        # A scheduler may send SIGTERM twice; only a second Ctrl-C means that someone cannot wait.
        if os.getpid() == self._process:
            impatient, self.pending = self.pending == number == signal.SIGINT, number
            if impatient or not self.holding:
                self.stop()
            elif self.can_break():
                self.can_break = lambda: False
                raise Interrupted

    def stop(self) -> NoReturn:
        """Pass the pending signal on, and raise what it stands for."""
        if callable(handler := self._previous.get(signal.Signals(self.pending))):
            handler(self.pending, None)
        raise KeyboardInterrupt if self.pending == signal.SIGINT else SystemExit(128 + self.pending)
