import types

import pytest

from functional_rl._compiler.cpu import pace


@pytest.fixture
def seconds_for(monkeypatch, use_threads):
    """The time of 20,000 calls on a made-up clock, given what one takes on one thread and on two."""
    use_threads(2)
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(pace, "_lost", 0.0)
    monkeypatch.setattr(pace, "_resting_until", 0.0)
    own = pace.Pace()

    def seconds_for(one, two):
        def work(threads):
            clock.now += one if threads == 1 else two

        start = clock.now
        for _ in range(20_000):
            own.run(work)
        return clock.now - start

    return seconds_for


def test_threads_rest_while_they_only_wait_and_come_back_afterwards(seconds_for):
    assert seconds_for(1e-3, 0.5e-3) < 10.1
    assert seconds_for(1e-3, 4e-3) < 21.5
    assert seconds_for(1e-3, 0.5e-3) < 10.5
