"""Runs a generator in a forked process, so that it cannot change, crash or stall this one."""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil
import torch


def gathered(values: Iterator[Any], seconds: float) -> list[Any]:
    """The JSON values that it yields before it ends, fails, or runs out of time."""
    sys.stdout.flush()
    reading, writing = os.pipe()
    process = os.fork()
    if not process:
        _send(values, writing)
    os.close(writing)
    received, deadline = b"", time.monotonic() + seconds
    try:
        # An empty line ends them, since a process that the child has started may hold the pipe open.
        while not received.endswith(b"\n\n") and _is_readable(reading, deadline):
            more = os.read(reading, 1 << 16)
            received += more or b"\n\n"
    finally:
        os.close(reading)
        _end(process)
    return [json.loads(line) for line in received.splitlines() if line]


def _is_readable(descriptor: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(max(0, 1000 * (deadline - time.monotonic()))))


def _send(values: Iterator[Any], descriptor: int) -> NoReturn:
    try:
        # The parent's threads did not come along, and OpenMP would wait for them.
        torch.set_num_threads(1)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for value in values:
            os.write(descriptor, f"{json.dumps(value)}\n".encode())
    finally:
        with contextlib.suppress(OSError):
            os.write(descriptor, b"\n\n")
        os._exit(0)


def _end(process: int) -> None:
    with contextlib.suppress(psutil.Error):
        child = psutil.Process(process)
        for each in [child, *child.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                each.kill()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(process, 0)
