"""How libraries are built in the background, and how a kernel's errors reach Python."""

import os
import threading
import types

import pytest
import torch

import functional_rl as frl
from functional_rl._compiler.cpu import native, toolchain

SET_SECOND = 'extern "C" void kernel(float* out, int64_t n) { out[1] = n; }'


@pytest.fixture
def kernel():
    return native.Library().add(["float*", "int64_t"], SET_SECOND)


def failing_first(monkeypatch, *errors):
    pending, load = list(errors), toolchain.load

    def flaky(tools, source):
        if pending:
            raise pending.pop()
        return load(tools, source)

    monkeypatch.setattr(toolchain, "load", flaky)


def runs(kernel):
    kernel(out := torch.zeros(2), 7)
    return out.tolist() == [0, 7]


def test_a_failed_build_is_tried_again_at_the_next_call(kernel, monkeypatch):
    failing_first(monkeypatch, frl.InputError("full"))
    with pytest.raises(frl.InputError, match="full"):
        runs(kernel)
    assert runs(kernel)


def test_a_build_that_a_signal_stopped_is_tried_again_at_once(kernel, monkeypatch):
    failing_first(monkeypatch, toolchain.KilledError())
    assert runs(kernel)


def test_another_process_does_not_wait_for_this_ones_build(kernel, monkeypatch):
    never = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "load", lambda tools, source: never.wait(60))
        kernel.library.start()
    monkeypatch.setattr(native, "os", types.SimpleNamespace(**{**vars(os), "getpid": lambda: -os.getpid()}))
    assert runs(kernel)
    never.set()


@pytest.mark.inductor
@pytest.mark.parametrize("threads", [1, 3])
def test_a_bad_index_or_divisor_on_any_thread_raises(threads, use_threads):
    def fn(table, rows, columns, places, divisors):
        scattered = torch.zeros(9, 4096).scatter(0, places.expand(1, 4096), 1.0)
        picked = table.gather(1, columns.expand(9, 1)).sum()
        return table[rows] * 2, table.index_select(0, rows[0]).sum(), scattered, picked, rows // divisors

    use_threads(threads)
    good = [torch.ones(9, 64), torch.full((2, 4096), 8), torch.tensor([[63]]), torch.tensor([[8]])]
    good, compiled = [*good, torch.ones(2, 4096, dtype=torch.int64)], frl.jit(fn)
    faults = [(1, 9), (1, -10), (2, 64), (3, 9)] + [(4, 0)] * (torch.__version__ >= "2.13")
    for position, value in faults:
        bad = [x.clone() for x in good]
        bad[position].view(-1)[-1] = value
        with pytest.raises(RuntimeError, match=r"index out of bounds|ZeroDivisionError"):
            compiled(*bad)
    torch.testing.assert_close(compiled(*good), fn(*good))
