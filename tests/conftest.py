import pytest

from functional_rl._compiler import building, program
from functional_rl.transforms import jit


@pytest.fixture(autouse=True)
def stop_at_the_traced_graph(request, monkeypatch):
    """Inductor takes seconds per graph, so most tests run what jit traced instead."""

    def as_traced(module, examples, device, alone):
        module.recompile()
        return module.forward

    if not any(request.node.get_closest_marker(name) for name in ("inductor", "cuda")):
        monkeypatch.setattr(program, "compile_graph", as_traced)
        monkeypatch.setattr(program, "get_ready", lambda device: None)
        # A traced graph is no tape, so jit would trace a population again after trying one member.
        monkeypatch.setattr(building, "_fills_threads", lambda members: False)


@pytest.fixture
def compiles(monkeypatch):
    """The functions that any jit has compiled during the test."""
    seen = []
    monkeypatch.setattr(jit, "compile_listeners", [seen.append])
    return seen
