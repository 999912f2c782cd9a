"""What `make gpu-check` does before it needs a GPU."""

import importlib.util
import subprocess
import types

import torch

from tests.cuda import check


def test_it_names_every_missing_package(monkeypatch):
    assert not check.missing_packages()
    absent = ("optree", "pytest", "farama_notifications")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in absent else name)
    assert "lacks: optree pytest farama-notifications\n" in check.main([])


def test_it_fails_without_a_gpu_and_at_an_unknown_part(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a CUDA GPU" in check.main(["graphs"])
    assert "has no part grahps; PART takes any of: graphs" in check.main(["grahps"])


def test_it_goes_on_after_a_part_that_fails_and_then_fails(monkeypatch):
    ran = []

    def run(command, cwd):
        ran.append(command[2:])
        return types.SimpleNamespace(returncode=len(ran) == 1)

    monkeypatch.setattr(check, "obstacle", lambda: None)
    monkeypatch.setattr(subprocess, "run", run)
    assert check.main([]) == "gpu-check failed in: graphs" and ran == list(check.PARTS.values())
    assert check.main(["layers"]) is None and ran[-1] == check.PARTS["layers"]


def test_every_file_of_gpu_tests_is_in_a_part():
    named = {x for arguments in check.PARTS.values() for x in arguments if x.endswith(".py")}
    assert named == {str(x.relative_to(check.ROOT)) for x in check.ROOT.glob("tests/cuda/test_*.py")}


def test_make_builds_no_environment_for_it():
    command = [
        "make",
        "--dry-run",
        "--no-print-directory",
        "gpu-check",
        "PYTHON=given",
        "PART=runs",
        "VENV=absent",
    ]
    done = subprocess.run(command, cwd=check.ROOT, capture_output=True, text=True)
    assert done.stdout == "given -m tests.cuda.check runs\n"
