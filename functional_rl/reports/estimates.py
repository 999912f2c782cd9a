"""The interquartile mean and its stratified bootstrap interval (Agarwal et al., 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from functional_rl.envs.groups import Array
from functional_rl.reports.groups import Runs

_RESAMPLES, _CURVE_RESAMPLES = 50_000, 2_000  # As in rliable.
_NUMBERS_AT_ONCE = 4_000_000


class Estimate(NamedTuple):
    """The final IQM of `runs` runs per task, its 95% interval, and the same three along `steps`.

    The interval of a single run is NaN. `step` is None where tasks end at different steps.
    """

    iqm: float
    low: float
    high: float
    runs: int
    diverged: int
    step: int | None
    steps: list[int]
    curve: Array


def iqm_with_interval(scores: Array, resamples: int = _RESAMPLES) -> Array:
    """From [runs, tasks, ...] to [3, ...]: the IQM, and its interval from redrawing each task's runs."""
    from scipy import stats  # type: ignore[import-untyped]

    def iqm(*tasks: Array, axis: int = -1) -> Array:
        value: Array = stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)
        return value

    tasks = tuple(np.moveaxis(scores, 0, -1))
    point = iqm(*tasks)
    if len(scores) < 2 or np.isnan(scores).any():
        return np.array([point, point * np.nan, point * np.nan])
    result = stats.bootstrap(
        tasks,
        iqm,
        n_resamples=resamples,
        batch=max(1, _NUMBERS_AT_ONCE // scores.size),
        axis=-1,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    return np.array([point, *result.confidence_interval])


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
    iqm, low, high = iqm_with_interval(scores).tolist()
    return Estimate(iqm, low, high, count, diverged, ends.pop() if len(ends) == 1 else None, steps, curve)
