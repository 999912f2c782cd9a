"""How libraries are built, with a stand-in for the compiler."""

import contextvars
import os
import threading

import pytest

from functional_rl import _torch
from functional_rl._compiler.cpu import native


@pytest.fixture
def library():
    library = native.Library()
    library.add([], 'extern "C" void kernel() {}')
    return library


def test_a_build_sees_the_callers_settings(library, monkeypatch):
    width = contextvars.ContextVar("width", default=512)
    monkeypatch.setattr(_torch, "load_cpp", lambda source, types: width.get())
    width.set(256)
    assert library.entry == 256


def test_a_failed_build_is_tried_again(library, monkeypatch):
    divisors = iter([0, 1])
    monkeypatch.setattr(_torch, "load_cpp", lambda source, types: 7 // next(divisors))
    with pytest.raises(ZeroDivisionError):
        _ = library.entry
    assert library.entry == 7


def test_another_process_does_not_wait_for_this_ones_build(library, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(_torch, "load_cpp", lambda source, types: never.wait(5))
    library.start()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    monkeypatch.setattr(_torch, "load_cpp", lambda source, types: "built anew")
    assert library.entry == "built anew"
    never.set()
