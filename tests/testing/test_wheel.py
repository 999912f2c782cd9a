"""The kit as a user meets it: from the wheel, in a folder with no conftest."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

USER_TESTS = """
import torch
import functional_rl as frl

def log_cosh(prediction, target):
    return torch.log(torch.cosh(prediction - target))

def test_log_cosh(variant, frl_key):
    q, target = frl.random.normal(frl_key, (2, 8))
    frl.testing.assert_pure(log_cosh, q, target)
    frl.testing.assert_numerical_gradients(log_cosh, q, target)
    frl.testing.assert_trees_close(variant(log_cosh)(q, target), log_cosh(q, target))

def impure(prediction, target):
    prediction -= target
    return torch.log(torch.cosh(prediction))

def test_impure(frl_key):
    frl.testing.assert_pure(impure, *frl.random.normal(frl_key, (2, 8)))

def test_runs_from_the_wheel_without_the_strategies():
    import sys
    assert frl.testing.__file__.startswith(sys.prefix)
    assert "functional_rl.testing.strategies" not in sys.modules
"""


@pytest.mark.slow
def test_a_user_tests_a_critic_loss_with_the_wheel(tmp_path, pytestconfig):
    def run(*command, cwd=tmp_path):
        return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)

    source, env, project = (tmp_path / name for name in ("source", "env", "project"))
    shutil.copytree(pytestconfig.rootpath / "functional_rl", source / "functional_rl")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(pytestconfig.rootpath / name, source)
    built = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    assert built.returncode == 0, built.stderr

    # Borrow every package but this one, so that the entry point can only come from the wheel.
    venv.create(env, symlinks=True)
    python, borrowed = env / "bin" / "python", tmp_path / "borrowed"
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "functional_rl" not in package.name:
            (borrowed / package.name).symlink_to(package)
    (next(env.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    installed = run(python, "-m", "pip", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    assert installed.returncode == 0, installed.stderr

    project.mkdir()
    (project / "test_loss.py").write_text(USER_TESTS)
    output = run(python, "-m", "pytest", "-q", "-rs", cwd=project).stdout
    assert "impure is not pure:" in output, output
    assert "it changes its argument prediction: worst error" in output
    assert "purity.py" not in output
    if torch.cuda.is_available():
        assert "1 failed, 5 passed" in output, output
    else:
        assert "1 failed, 4 passed, 1 skipped" in output, output
        assert "needs a CUDA GPU" in output
