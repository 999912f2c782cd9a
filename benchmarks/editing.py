"""How long a user waits for a result after changing a line of their own recipe."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.curves import read_rows
from benchmarks.harness import Figure, seconds_to_import_torch, timed

RECIPE = """\
import functional_rl as frl


def my_loss(prediction, target):
    error = prediction - target
    return {loss}


def mine(observation_space, action_space):
    return frl.agents.sac(observation_space, action_space, hidden=(64, 64), critic_loss=my_loss)
"""
# Each has operators of its own, since a compiler might take a changed constant as data.
LOSSES = ("0.5 * error.square()", "error.abs()", "(1 + error.square()).sqrt()", "error.square().log1p()")
_COMMAND = (
    "-m functional_rl train my_recipe:mine --env Pendulum-v1 --seeds 4 --batch-size 64 "
    "--warmup 100 --steps 110 --eval-episodes 1"
)


def _train_with(loss: str, label: str, folder: Path) -> tuple[float, str]:
    """The seconds of the whole command, and the last critic loss that it logged."""
    (folder / "my_recipe.py").write_text(RECIPE.format(loss=loss))
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, *_COMMAND.split(), "--out", str(out)]
    seconds, _ = timed(command, cwd=folder, TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"))
    print(f"  {f'{label}: {loss}':44}{seconds:8.1f} s")
    return seconds, read_rows(out / "metrics.csv")[-1]["critic_loss"]


def edit() -> Iterator[Figure]:
    """A user's SAC on 4 seeds, for ten updates and one episode, after a new loss: the best of 3 edits."""
    with tempfile.TemporaryDirectory() as folder:
        _, first_logged = _train_with(LOSSES[0], "empty cache", Path(folder))
        seconds, logged = zip(*(_train_with(x, "edited", Path(folder)) for x in LOSSES[1:]), strict=True)
    if len({first_logged, *logged}) < len(LOSSES):
        raise RuntimeError("two recipes logged the same critic loss, so an edit did not reach the update")
    yield Figure("a run after an edit / import torch", min(seconds) / seconds_to_import_torch(), 4, True)
