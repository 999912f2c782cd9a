import subprocess
import sys

import pytest
import torch

import functional_rl as frl
from functional_rl import testing


def test_variants_keep_the_signature_and_the_result(variant):
    def scale(batch, factor, *, name):
        return {name: batch["x"] * factor, "rows": len(batch["x"]), "nothing": None}

    result = variant(scale)({"x": torch.arange(3.0)}, 2, name="y")
    testing.assert_trees_equal(result, {"y": torch.tensor([0.0, 2, 4]), "rows": 3, "nothing": None})


@pytest.mark.parametrize(("name", "error"), [("vmap", RuntimeError), ("compiled", frl.InputError)])
def test_variants_expose_a_branch_on_a_tensor(name, error):
    def magnitude(x):
        return x if x > 0 else -x

    assert testing.Variant("eager")(magnitude)(torch.tensor(-2.0)) == 2
    with pytest.raises(error, match=r"data-dependent|cannot read"):
        testing.Variant(name)(magnitude)(torch.tensor(-2.0))


def test_key_and_device(frl_key, frl_device):
    testing.assert_trees_equal(frl_key.to(frl_device), frl.key(0, frl_device))


def test_compiles_are_counted(frl_compiles):
    double = frl.jit(fn := lambda x: 2 * x)
    with testing.record_compiles() as inner:
        for size in (2, 2, 3):
            double(torch.ones(size))
    double(torch.ones(4))
    assert (inner, frl_compiles) == ([fn] * 2, [fn] * 3)


def test_jit_can_be_turned_off(frl_no_jit, frl_compiles):
    assert frl.jit(lambda x: x.item())(torch.tensor(3)) == 3
    assert frl_compiles == []


UNRELATED = """
import sys
import pytest

@pytest.mark.parametrize("variant", ["a", "b"])
def test_own_parameter(variant):
    assert variant in "ab"

class TestOwnFixture:
    @pytest.fixture
    def variant(self):
        return "mine"

    def test_it(self, variant):
        assert variant == "mine"

def test_nothing_heavy(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("functional_rl")
    assert not {"torch", "gymnasium", "optree", "functional_rl.testing"} & sys.modules.keys()
"""


def test_an_unrelated_project_is_not_affected(tmp_path):
    (tmp_path / "test_other.py").write_text(UNRELATED)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith("4 passed in"), done.stdout
