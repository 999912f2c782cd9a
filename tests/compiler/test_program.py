"""Each way of running a `Cycle`, against numbers worked out in a plain loop."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler import program
from functional_rl._compiler.cpu import relay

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
def tapes(monkeypatch, use_threads):
    """The lengths of the parallel loops in each program that is made, with two threads."""
    made = []

    def noted(step, make=relay.Assembly):
        assembly = make(step)
        made.append([x.length for x in assembly.instructions if getattr(x, "by_member", False)])
        return assembly

    monkeypatch.setattr(relay, "Assembly", noted)
    use_threads(2)
    return made


@pytest.mark.parametrize("donate", [False, True])
def test_a_population_is_one_tape_played_for_each_member(tapes, donate):
    step, states = frl.jit(population_step(finish), donate=donate), STATES.clone()
    assert_close(step(step(states, BATCHES), BATCHES), expected(expected(STATES)))
    assert tapes == [[4]] and torch.equal(states, STATES)


def test_a_population_whose_step_is_a_plain_function_runs_by_member_too(tapes):
    step = frl.population(frl.Agent(None, update, None, None, updates_per_call=1)).train_step
    assert_close(frl.jit(lambda s, b: step(s, b[:, 0]))(STATES, BATCHES), STATES * SCALE + BATCHES[:, 0])
    assert tapes == [[4]]


def test_a_scan_of_any_length_is_one_tape_of_the_same_size(tapes):
    for length in (10, 10_000):
        rows = torch.ones(length, 3)
        total, sums = frl.jit(lambda xs: frl.scan(lambda c, x: (c + x, c[0]), xs[0], xs))(rows)
        assert total.tolist() == [length + 1] * 3 and sums.tolist() == list(range(1, length + 1))
    assert tapes == [[], []]


def test_members_that_need_torch_are_computed_together(tapes):
    def sorting(state, row):
        return (state - row).cumprod(0).sort().values

    assert_close(frl.jit(population_step(sorting))(STATES, BATCHES), expected(STATES, sorting))
    assert tapes == [[]]


def test_a_wrapper_that_mixes_members_sees_them_all(tapes):
    step = population_step(finish)

    @functools.wraps(step.finish)
    def centred(states, rows):
        states = step.finish(states, rows)
        return states - states.mean(0)

    result = frl.jit(dataclasses.replace(step, finish=centred))(STATES, BATCHES)
    assert_close(result, expected(STATES) - expected(STATES).mean(0))
    assert tapes == [[]]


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
    assert program.fills_threads(members) == fills


def test_a_torch_newer_than_any_tested_is_announced_once(monkeypatch, recwarn):
    program.get_ready(torch.device("meta"))
    assert not recwarn
    monkeypatch.setattr(program, "_has_warned", False)
    monkeypatch.setattr(torch, "__version__", "2.15.0a0+git1234")
    for _ in range(2):
        program.get_ready(torch.device("meta"))
    assert ["up to torch 2.14" in str(x.message) for x in recwarn] == [True]
