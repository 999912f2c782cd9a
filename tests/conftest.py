import gc
import re

import pytest
import torch

from functional_rl.testing import record_compiles


def pytest_collection_finish():
    """Spare each search for garbage the objects of the oracles' modules, which stay."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_unless")) and not re.search(*quick.args, item.callspec.id):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_list_of_trusted_runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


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
