import pytest

from functional_rl.transforms import jit


@pytest.fixture
def compiles(monkeypatch):
    """The functions that any jit has compiled during the test."""
    seen = []
    monkeypatch.setattr(jit, "compile_listeners", [seen.append])
    return seen
