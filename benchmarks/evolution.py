"""The evolution strategy beside evosax and gymnax."""

import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Figure, timed


def _seconds(program: str, sizes: tuple[int, ...]) -> tuple[float, float]:
    """Those of a new process with an empty cache, and those of one compiled generation."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", f"benchmarks.contenders.{program}", *map(str, sizes)]
        whole, printed = timed(command, TORCHINDUCTOR_CACHE_DIR=cache)
    each, score = map(float, printed.split())
    print(f"  {program:44}{whole:8.1f} s, {each:.3f} s a compiled generation, last return {score:.0f}")
    return whole, each


def open_es(
    members: int = 100, episodes: int = 20, width: int = 64, generations: int = 10
) -> Iterator[Figure]:
    """Ten generations of 100 CartPole policies at 64x64, each scored on 20 episodes of 500 steps."""
    sizes = members, episodes, width, generations
    ours, theirs = _seconds("open_es_run", sizes), _seconds("evosax_run", sizes)
    yield Figure("OpenES on CartPole: x evosax", theirs[0] / ours[0], 1)
    yield Figure("OpenES on CartPole, after compiling: x evosax", theirs[1] / ours[1], 1)
