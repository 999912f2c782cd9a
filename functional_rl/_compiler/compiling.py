"""`compile`: traces a function, builds its program, and finds the guards under which that stays right."""

import contextlib
import enum
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from functional_rl._base.garbage import rarely_collecting
from functional_rl._compiler import guards, program, tracing
from functional_rl._compiler.cpu import tape

# It is given the function that is about to be built.
Announce = Callable[[Callable[..., object]], None]

# Torch's tracer and compiler keep global state.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Members(enum.Enum):
    """How a population is traced: as one batched graph, with its updates in loops, or as its first member."""

    BATCHED = enum.auto()
    LOOPED = enum.auto()
    SINGLE = enum.auto()


class Built(NamedTuple):
    """A program, which is right while the `guards` hold. `members` is how it was traced in the end."""

    trace: tracing.Trace
    program: program.Program
    constants: list[Tensor]
    guards: list[guards.Guard]
    members: Members


def compile(
    call: tracing.Call,
    members: Members,
    programs: dict[str, program.Program],
    announce: Announce,
    *,
    guarded: bool = True,
) -> Built:
    """Call it inside `exclusively`. `programs` holds earlier ones by fingerprint, and gains this one."""
    program.get_ready(call.device)
    before = guards.snapshot(call.fn, call.layout.static) if guarded else {}
    traced = trace(call, members)
    if traced.fingerprint not in programs:
        announce(call.fn)
        try:
            programs[traced.fingerprint] = _build(call, traced, members)
        except tape.UnrecordableError:
            members = Members.BATCHED
            traced = trace(call, members)
            programs[traced.fingerprint] = _build(call, traced, members)
    watched = []
    if guarded:
        watched = [*guards.settled(before, guards.snapshot(call.fn, call.layout.static)), *traced.guards]
    return Built(traced, programs[traced.fingerprint], _constants(call, traced), watched, members)


def trace(call: tracing.Call, members: Members) -> tracing.Trace:
    if members is Members.SINGLE:
        call = call._replace(tensors=[x[:1] for x in call.tensors])
    return tracing.trace(call, program.fills_threads if members is Members.LOOPED else None)


def _constants(call: tracing.Call, traced: tracing.Trace) -> list[Tensor]:
    return [x.detach().to(call.device) for x in traced.constants.values()]


def _build(call: tracing.Call, traced: tracing.Trace, members: Members) -> program.Program:
    constants, single_member = _constants(call, traced), members is Members.SINGLE
    return program.build(traced, constants, call.device, donate=call.donate, single_member=single_member)


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """One thread at a time, and outside inference mode, whose tensors could not serve later calls."""
    grad_enabled = torch.is_grad_enabled()
    with _lock, rarely_collecting(), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


def torch_flags() -> Hashable:
    """The torch-wide switches that change what a trace or its kernels hold."""
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.backends.cuda.matmul.fp32_precision,
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")),
    )
