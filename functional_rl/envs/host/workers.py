"""`WorkerGroup`: ordinary environments in a process of their own, which writes to the shared buffers."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium as gym
import psutil
import torch

from functional_rl.envs.host.groups import PlainGroup, Restarts, Retraced, Site
from functional_rl.envs.host.records import Record
from functional_rl.tree import Tree

# The attribute of an error that says where it was raised, since its traceback stays in the worker.
PLACE = "raised_in_worker_at"
_SECONDS_TO_CLOSE = 1.0
# Waking a process can take as long as a step, so each side stays awake through shorter waits than this.
_SECONDS_AWAKE = 2e-3
_USUAL_THRESHOLDS = gc.get_threshold()
# A step needs no pickle. Its answer is empty unless an episode ended.
_STEP, _MASKED_STEP = b"s", b"m"


class WorkerGroup:
    """It is forked, so the factory need not pickle. It ignores SIGTERM and Ctrl-C, which are the run's."""

    runs_users_code = False

    def __init__(
        self, site: Site, span: range, make: Callable[[int], gym.Env[Tree, Tree]], number: int, count: int
    ) -> None:
        self.span, self.at, context = span, span.start, multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        # A worker learns of its parent's death from its pipe, so no worker may hold the parent's end.
        util.register_after_fork(self._pipe, type(self._pipe).close)
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._inbox = _Inbox(self._pipe, count <= len(cores))
        self._process = context.Process(
            target=_serve, args=(_Inbox(theirs, count <= len(cores)), site, span, make)
        )
        self._process.start()
        # Otherwise the scheduler may put two workers on one core, and the idle parent on another.
        if count == len(cores):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid or 0, [cores[number]])
        theirs.close()
        self._stop = util.Finalize(self, _stop, (self._process, self._pipe), exitpriority=0)
        self._is_busy = True

    def reset(self, seeds: Sequence[int]) -> None:
        self._ask(pickle.dumps(("reset", seeds)))
        self._answer()

    def send(self, is_masked: bool) -> None:
        self._ask(_MASKED_STEP if is_masked else _STEP)

    def receive(self) -> Restarts:
        return self._answer() or {}

    def retrace(self, records: Sequence[Record]) -> list[Retraced]:
        self._ask(pickle.dumps(("retrace", records)))
        return list(self._answer())

    def wait_until_ready(self) -> None:
        if self._is_busy:
            self._answer()

    def _ask(self, message: bytes) -> None:
        self.wait_until_ready()
        self._is_busy = True
        with contextlib.suppress(OSError):  # Waiting for the answer will tell why.
            self._pipe.send_bytes(message)

    def _answer(self) -> Any:
        try:
            # An environment's own child may hold the pipe open after the worker's death.
            while not self._inbox.wait(1.0):
                if not self._process.is_alive():
                    raise EOFError
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_CLOSE)
            status = self._process.exitcode or 0
            how = (
                f"by signal {-status} ({signal.strsignal(-status)})"
                if status < 0
                else f"with status {status}"
            )
            raise ChildProcessError(f"its worker process ended {how}") from None
        self._is_busy = False
        result, error, self.at = pickle.loads(message) if message else (None, None, self.span.start)
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        """Let it close its environments while the others do."""
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(b"")
        self._deadline = time.monotonic() + _SECONDS_TO_CLOSE * (1 if self._is_busy else 30)

    def close(self) -> None:
        if not hasattr(self, "_deadline"):
            self.hang_up()
        self._process.join(max(0, self._deadline - time.monotonic()))
        self._stop()


class _Inbox:
    def __init__(self, pipe: Connection, has_a_core: bool) -> None:
        self.pipe, self._poller, self._waited = pipe, select.poll(), 0.0
        self._seconds_awake = _SECONDS_AWAKE * has_a_core
        self._poller.register(pipe, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether a message arrives in that time."""
        start, poll = time.perf_counter(), self._poller.poll
        until = start + self._seconds_awake * (self._waited < self._seconds_awake)
        while not poll(0) and time.perf_counter() < until:
            os.sched_yield()
        has_arrived = bool(poll(1000 * seconds))
        self._waited = time.perf_counter() - start
        return has_arrived


def _stop(process: BaseProcess, pipe: Connection) -> None:
    pipe.close()
    if process.is_alive():
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    process.join()


def _serve(inbox: _Inbox, site: Site, span: range, make: Callable[[int], gym.Env[Tree, Tree]]) -> None:
    # A handler, since a program that an environment starts would inherit an ignored signal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # The parent's threads did not come along, and OpenMP would wait for them.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    envs: list[gym.Env[Tree, Tree]] = []
    group = None
    try:
        envs.extend(map(make, span))
        group = PlainGroup(site, span, envs)
        answer = b""
    except Exception as error:
        answer = _failure(error, span.start)
    with contextlib.suppress(EOFError, OSError):
        while message := _next_message(inbox, answer):
            assert group
            try:
                result = _carry_out(group, message)
                answer = pickle.dumps((result, None, span.start)) if result else b""
            except Exception as error:
                answer = _failure(error, group.at)
    for env in envs:
        env.close()


def _end_with(parent: int) -> None:
    """A stuck step would never notice that the run was killed."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_TO_CLOSE)
    time.sleep(_SECONDS_TO_CLOSE)
    os._exit(1)


def _next_message(inbox: _Inbox, answer: bytes) -> bytes:
    inbox.pipe.send_bytes(answer)
    inbox.wait(_SECONDS_AWAKE)
    return bytes(inbox.pipe.recv_bytes())


def _carry_out(group: PlainGroup, message: bytes) -> object:
    if message in (_STEP, _MASKED_STEP):
        group.send(message == _MASKED_STEP)
        return group.receive()
    method, argument = pickle.loads(message)
    return getattr(group, method)(argument)


def _failure(error: Exception, at: int) -> bytes:
    where = traceback.extract_tb(error.__traceback__)
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:  # Its class may be a local one.
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.__dict__[PLACE] = f"{where[-1].filename}, line {where[-1].lineno}"
    return pickle.dumps((None, error, at))
