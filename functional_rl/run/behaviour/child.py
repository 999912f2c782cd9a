"""Runs a generator in a forked process, so that it cannot change, crash or stall this one."""

import contextlib
import fcntl
import json
import os
import select
import stat
from collections.abc import Iterator
from typing import NoReturn, TypeVar

import psutil
import torch

T = TypeVar("T")


def gathered(values: Iterator[T], first_seconds: float, later_seconds: float) -> list[T]:
    """The JSON values that it yields before it ends, fails, or takes too long for a value."""
    reading, writing = os.pipe()
    process = os.fork()
    if not process:
        _send(values, writing)
    os.close(writing)
    received = b""
    try:
        # An empty line ends them, since a process that the child has started may hold the pipe open.
        while not received.endswith(b"\n\n"):
            is_ready = _is_readable(reading, later_seconds if received else first_seconds)
            received += (is_ready and os.read(reading, 1 << 16)) or b"\n\n"
    finally:
        os.close(reading)
        _end(process)
    return [json.loads(line) for line in received.splitlines() if line]


def _is_readable(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def _send(values: Iterator[object], descriptor: int) -> NoReturn:
    try:
        # The parent's threads did not come along, and OpenMP would wait for them.
        torch.set_num_threads(1)
        _part_from_the_parents_files(descriptor)
        for value in values:
            os.write(descriptor, f"{json.dumps(value)}\n".encode())
    finally:
        with contextlib.suppress(OSError):
            os.write(descriptor, b"\n\n")
        os._exit(0)


def _part_from_the_parents_files(kept: int) -> None:
    """A fork shares each file's position and each connection, so using one would move the parent's on."""
    inherited = [int(name) for name in os.listdir("/dev/fd") if int(name) != kept]
    for number in inherited:
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            mode, access = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            if number in (1, 2) or (stat.S_ISREG(mode) and access == os.O_WRONLY):
                own = os.open(os.devnull, os.O_WRONLY)
            elif stat.S_ISREG(mode):
                own = os.open(f"/dev/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISDIR(mode) or (stat.S_ISCHR(mode) and access == os.O_RDONLY):
                continue
            else:
                own = os.open(os.devnull, os.O_RDONLY)  # Writing fails, and reading finds the end.
            os.dup2(own, number)
            os.close(own)


def _end(process: int) -> None:
    with contextlib.suppress(psutil.Error):
        child = psutil.Process(process)
        for each in [child, *child.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                each.kill()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(process, 0)
