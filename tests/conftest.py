import gc
import re

import pytest
import torch

from functional_rl._compiler import program
from functional_rl._compiler.cpu import stored
from functional_rl.testing import record_compiles


def pytest_collection_finish():
    """Spare each search for garbage the objects of the oracles' modules, which stay."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_unless")) and not re.search(*quick.args, item.callspec.id):
            item.add_marker(pytest.mark.slow)


def as_traced(graph, inputs, device, alone):
    return graph.forward


@pytest.fixture(autouse=True)
def stop_at_the_traced_graph(request, monkeypatch):
    """Inductor takes seconds per graph, so most tests run what jit traced instead."""
    if not any(request.node.get_closest_marker(name) for name in ("inductor", "cuda")):
        monkeypatch.setattr(program, "compile_graph", as_traced)
        monkeypatch.setattr(program, "get_ready", lambda device: None)
        monkeypatch.setattr(stored, "load", lambda name: None)
        # A traced graph is no tape, so jit would trace a population again after trying one member.
        monkeypatch.setattr(program, "fills_threads", lambda members: False)


@pytest.fixture
def compiles():
    """The functions that any jit has compiled during the test."""
    with record_compiles() as seen:
        yield seen


@pytest.fixture
def use_threads():
    """Sets torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
