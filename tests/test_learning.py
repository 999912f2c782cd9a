import statistics

import pytest

from benchmarks.learning import RUNS, final_returns


@pytest.mark.slow
def test_td3_learns_pendulum_through_the_command(tmp_path):
    arguments = "td3 --env Pendulum-v1 --steps 14000 --hidden 64 64 --batch-size 64 --lr 1e-3 --warmup 1000"
    # Doing nothing, or acting at random, gives about -1200.
    assert statistics.mean(final_returns(arguments, tmp_path)) > -400


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_each_documented_run_ends_in_its_range(name, tmp_path):
    arguments, low, high = RUNS[name]
    assert low <= statistics.mean(final_returns(arguments, tmp_path)) <= high
