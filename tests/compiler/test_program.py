"""Each way of running a `Cycle`, through Inductor, against numbers worked out in a plain loop."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import _torch
from functional_rl._compiler import building, program
from functional_rl._compiler.cpu import native, tape

pytestmark = pytest.mark.inductor
SCALE = torch.tensor([1.0, 2.0, 3.0])
STATES, BATCHES = torch.arange(12.0).view(4, 3), torch.arange(60.0).view(4, 5, 3).cos()


def update(state, row):
    return state * SCALE + row


def finish(state, row):
    return state - row.sum()


def population_step(finish):
    cycle = frl.Cycle(lambda state, batch: (state, batch), update, finish)
    return frl.population(frl.Agent(None, cycle, None, None, updates_per_call=5)).train_step


def expected(states, finish=finish):
    for rows in BATCHES.unbind(1):
        states = states * SCALE + rows
    return torch.stack([finish(*member) for member in zip(states, rows, strict=True)])


@pytest.fixture
def tapes(monkeypatch):
    """The `members` of each tape that is made, with two threads."""
    made, threads = [], torch.get_num_threads()

    class Noted(tape.Tape):
        def __init__(self, recording, members=None):
            made.append(members)
            super().__init__(recording, members)

    monkeypatch.setattr(tape, "Tape", Noted)
    torch.set_num_threads(2)
    yield made
    torch.set_num_threads(threads)


@pytest.mark.parametrize("donate", [False, True])
def test_a_population_is_one_tape_played_for_each_member(tapes, donate):
    step, states = frl.jit(population_step(finish), donate=donate), STATES.clone()
    assert_close(step(step(states, BATCHES), BATCHES), expected(expected(STATES)))
    assert tapes == [4] and torch.equal(states, STATES)


def test_a_loop_too_long_to_record_plays_a_tape_for_each_update(tapes, monkeypatch):
    monkeypatch.setattr(tape, "_MOST_CALLS", 3)
    assert_close(frl.jit(population_step(finish))(STATES, BATCHES), expected(STATES))
    assert tapes == [4, 4]


def test_code_cached_for_another_vector_width_is_not_served(monkeypatch):
    sources = []
    monkeypatch.setattr(native.Library, "start", lambda library: sources.append(library._source()))
    for bits in (_torch.vector_bits(), 0):
        monkeypatch.setattr(_torch, "vector_bits", lambda bits=bits: bits)
        program.build(lambda x: x * 5, (torch.ones(64),), donate=False)
    assert "Vectorized" not in sources[1] and sources[0] != sources[1]


def test_a_part_that_torch_must_run_leaves_the_other_a_tape(tapes):
    def sorting(state, row):
        return (state - row).cumprod(0).sort().values

    assert_close(frl.jit(population_step(sorting))(STATES, BATCHES), expected(STATES, sorting))
    assert tapes == [None]


def test_a_wrapper_that_mixes_members_sees_them_all(tapes):
    step = population_step(finish)

    @functools.wraps(step.finish)
    def centred(states, rows):
        states = step.finish(states, rows)
        return states - states.mean(0)

    result = frl.jit(dataclasses.replace(step, finish=centred))(STATES, BATCHES)
    assert_close(result, expected(STATES) - expected(STATES).mean(0))
    assert tapes == [None, None]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor in torch 2.11 does not check divisors")
def test_a_member_that_divides_by_zero_raises(tapes):
    cycle = frl.Cycle(lambda state, batch: (state, batch), torch.remainder, lambda state, row: state)
    step = frl.jit(frl.population(frl.Agent(None, cycle, None, None, updates_per_call=1)).train_step)
    assert step(torch.tensor([7, 7]), torch.tensor([[4], [5]])).tolist() == [3, 2]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        step(torch.tensor([7, 7]), torch.tensor([[4], [0]]))


@pytest.mark.parametrize(
    ("members", "threads", "fills"), [(1, 1, 1), (1, 2, 0), (3, 2, 1), (4, 16, 0), (17, 16, 1)]
)
def test_members_get_a_thread_each_when_that_keeps_most_threads_busy(monkeypatch, members, threads, fills):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert building._fills_threads(members) == fills
