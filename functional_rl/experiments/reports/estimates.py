"""The statistics of Agarwal et al. (2021), with intervals that redraw the runs of each task."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from functional_rl.envs.host.buffers import Array
from functional_rl.experiments.reports.groups import Runs

_RESAMPLES, _CURVE_RESAMPLES = 50_000, 2_000  # As in rliable.
_NUMBERS_AT_ONCE = 4_000_000


class Estimate(NamedTuple):
    """The final IQM of `runs` runs per task, its 95% interval, and the same three along `steps`.

    The interval of a single run is NaN. `step` is None where tasks end at different steps.
    A diverged run counts as minus infinity. `unfinished` says that a run ends before the report would.
    Where wrappers shape the rewards, `unwrapped` is the IQM of the task's own returns.
    """

    iqm: float
    low: float
    high: float
    runs: int
    diverged: int
    step: int | None
    steps: list[int]
    curve: Array
    unfinished: bool = False
    unwrapped: float | None = None


def iqm(*tasks: Array, axis: int = -1) -> Array:
    """The mean of the middle half of all tasks' scores."""
    from scipy import stats  # type: ignore[import-untyped]

    value: Array = stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)
    return value


def iqm_with_interval(scores: Array, resamples: int = _RESAMPLES) -> Array:
    """From [runs, tasks, ...] to [3, ...]: the IQM, and its interval."""
    return _with_interval(iqm, np.moveaxis(scores, 0, -1), resamples)


def shares_above(scores: Array, thresholds: Array) -> Array:
    """From [runs, tasks] to [3, thresholds]: the share of all scores above each, and its interval."""
    above = np.moveaxis(scores[..., None] > thresholds, 0, -1).astype(float)
    return _with_interval(
        lambda *tasks, axis=-1: np.concatenate(tasks, axis).mean(axis), above, _CURVE_RESAMPLES
    )


def chance_of_improvement(scores: Array, others: Array) -> Array:
    """From two [runs, tasks] to [3]: how often a run beats another's on a task, with a tie as half."""

    def chance(*tasks: Array, axis: int = -1) -> Array:
        half = len(tasks) // 2
        pairs = ((x[..., :, None], y[..., None, :]) for x, y in zip(tasks[:half], tasks[half:], strict=True))
        # Compared, since two diverged runs have no difference.
        value: Array = np.mean([((x > y).mean((-2, -1)) + (x >= y).mean((-2, -1))) / 2 for x, y in pairs], 0)
        return value

    return _with_interval(chance, [*scores.T, *others.T], _RESAMPLES, pairs=len(others))


def _with_interval(
    statistic: Callable[..., Array], tasks: Iterable[Array], resamples: int, pairs: int = 1
) -> Array:
    """Each of `tasks` has its runs along the last axis."""
    tasks = tuple(tasks)
    point = statistic(*tasks)
    if any(x.shape[-1] < 2 for x in tasks):
        return np.array([point, np.full_like(point, np.nan), np.full_like(point, np.nan)])
    generator, redrawn = np.random.default_rng(0), []
    batch = max(1, _NUMBERS_AT_ONCE // (pairs * sum(x.size for x in tasks)))
    for start in range(0, resamples, batch):
        size = min(batch, resamples - start)
        redrawn.append(
            statistic(*(x[..., generator.integers(x.shape[-1], size=(size, x.shape[-1]))] for x in tasks))
        )
    values = np.concatenate(redrawn, -1)
    with np.errstate(invalid="ignore"):
        bounds = np.quantile(values, [0.025, 0.975], axis=-1)
    # NumPy gives NaN for a quantile that lies next to minus infinity, as SciPy's bootstrap would.
    return np.array([point, *np.where(np.isnan(bounds) & ~np.isnan(values).any(-1), -np.inf, bounds)])


def final_scores(tasks: Sequence[Runs]) -> Array:
    """[runs, tasks]. Every task gives as many runs as the one with fewest, so that each weighs the same."""
    count = min(len(runs.values) for runs in tasks)
    return np.stack([runs.values[:count, -1] for runs in tasks], 1)


def estimate(tasks: Sequence[Runs]) -> Estimate:
    """Summarise one label over one task or several."""
    scores, ends = final_scores(tasks), {runs.steps[-1] for runs in tasks}
    count, steps = len(scores), sorted(set.intersection(*(set(runs.steps) for runs in tasks)))
    history = np.stack([runs.values[:count, np.isin(runs.steps, steps)] for runs in tasks], 1)
    curve = iqm_with_interval(history, _CURVE_RESAMPLES) if steps else np.empty((3, 0))
    diverged = sum(int(runs.diverged[:count].sum()) for runs in tasks)
    middle, low, high = iqm_with_interval(scores).tolist()
    step, unfinished = ends.pop() if len(ends) == 1 else None, any(runs.unfinished for runs in tasks)
    unwrapped = float(iqm(tasks[0].unwrapped)) if len(tasks) == 1 and tasks[0].unwrapped is not None else None
    return Estimate(middle, low, high, count, diverged, step, steps, curve, unfinished, unwrapped)
