import re
import subprocess
import sys
from pathlib import Path

import pytest

from functional_rl import testing
from functional_rl.testing import strategies

MANUAL = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()


def test_every_public_name_has_a_docstring_and_is_in_the_manual():
    for module in (testing, strategies):
        for name in module.__all__:
            assert f"`{name}" in MANUAL
            assert getattr(module, name).__doc__
    for name in (*testing.AGENT_LAWS, *testing.PROBES, *testing.VARIANTS):
        assert f"`{name}`" in MANUAL


@pytest.mark.slow
def test_every_block_passes_as_a_test_file_of_its_own(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert blocks and all("def test_" in block for block in blocks)
    for index, block in enumerate(blocks):
        (tmp_path / f"test_block_{index}.py").write_text(block)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
