"""`make gpu-check`: says what this Python lacks, or runs the named parts. It installs nothing."""

import importlib.util
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_TESTS = ["-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--durations=3"]
_BENCHMARK = ["-m", "benchmarks.cuda"]
# Python's arguments for each part, the most telling first.
PARTS = {
    "graphs": [*_TESTS, "tests/cuda/test_cuda_graphs.py"],
    "programs": [*_TESTS, "tests/cuda/test_cuda_programs.py"],
    "runs": [*_TESTS, "tests/cuda/test_cuda_runs.py", "-k", "not resumes"],
    "layers": [*_TESTS, "tests/cuda/test_cuda_layers.py"],
    "resume": [*_TESTS, "tests/cuda/test_cuda_runs.py", "-k", "resumes and not frl/"],
    "pure-resume": [*_TESTS, "tests/cuda/test_cuda_runs.py", "-k", "resumes and frl/"],
    "speed": [*_BENCHMARK, "--pure-members"],
    "pure-speed": [*_BENCHMARK, "--members", "--pure-members", "1", "2048"],
}
# The tests' own needs, and what Gymnasium and torchopt import.
_BESIDE_OUR_DEPENDENCIES = ["pytest", "cloudpickle", "farama-notifications", "graphviz", "typing-extensions"]


def missing_packages():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.match(r"[\w-]+", x)[0] for x in dependencies] + _BESIDE_OUR_DEPENDENCIES
    return [name for name in names if importlib.util.find_spec(name.replace("-", "_")) is None]


def obstacle():
    """Why no part could run, if there is a reason."""
    if missing := " ".join(missing_packages()):
        return (
            f"gpu-check installs nothing, and {sys.executable} lacks: {missing}\n"
            f"Without a network, fetch wheels for this Python elsewhere (pip download --no-deps {missing}). "
            "Unpack them here (pip install --no-index --no-deps --target DIR *.whl), and set PYTHONPATH=DIR"
        )
    import torch

    from functional_rl import InputError
    from functional_rl._compiler import gpu

    if not torch.cuda.is_available():
        return f"gpu-check needs a CUDA GPU, and torch {torch.__version__} sees none"
    try:
        gpu.get_ready(torch.device("cuda"))
    except InputError as error:
        return str(error)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    return None


def main(parts):
    if unknown := [part for part in parts if part not in PARTS]:
        return f"gpu-check has no part {unknown[0]}; PART takes any of: {' '.join(PARTS)}"
    if reason := obstacle():
        return reason
    failed = []
    for part in parts or PARTS:
        start = time.monotonic()
        status = subprocess.run([sys.executable, "-u", *PARTS[part]], cwd=ROOT).returncode
        failed += [part] if status else []
        print(f"{part}: {'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s", flush=True)
    return f"gpu-check failed in: {' '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
