"""When compiled code reuses memory: never at the cost of a number, always for a replay or an optimizer."""

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler.cpu import merging, segment, storage
from tests.compiler import hazards, programs

SQUARE = torch.arange(361.0).view(19, 19)


def moved_rows(x):
    y = x + 1
    y[torch.tensor([2, 0])] = y[1:3].clone()
    return y


@pytest.mark.parametrize("name", hazards.HAZARDS)
def test_a_state_is_not_overwritten_while_it_is_still_read(name):
    hazards.check(name, frl.jit)


def test_rows_are_moved_as_worked_out_on_paper():
    assert frl.jit(moved_rows)(torch.arange(16.0).view(4, 4))[:, 0].tolist() == [9, 5, 5, 13]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    programs.check(seed, frl.jit, [programs.MODES[seed % 6], programs.MODES[(seed + 1) % 6]])


@pytest.mark.parametrize(("owner", "rule"), [(storage, "may_overwrite"), (merging, "_can_interleave")])
def test_the_random_programs_catch_a_rule_that_allows_too_much(monkeypatch, owner, rule):
    monkeypatch.setattr(owner, rule, lambda *args: True)
    with pytest.raises(AssertionError, match="are off"):
        for seed in range(40):
            programs.check(seed, frl.jit, ["donated"])


@pytest.fixture
def codes(monkeypatch):
    made, usual = [], segment.compile_graph
    monkeypatch.setattr(segment, "compile_graph", lambda *args: made.append(usual(*args)) or made[-1])
    return made


def test_a_ring_is_written_in_place_even_if_its_old_rows_are_read_later(codes):
    def add(state, row):
        ring, at, _ = state
        new = ring.index_put((at,), row).index_put((at + 1,), -row)
        return new, at + 2, ring[at] + new[at]

    state = torch.ones(10_000, 3), torch.tensor([5]), torch.zeros(1, 3)
    assert_close(frl.jit(add, donate=True)(state, SQUARE[1, :3]), add(state, SQUARE[1, :3]))
    large = {
        memory for call in codes[0].calls for memory, _ in call.arguments if memory and memory.size > 100
    }
    assert len(large) == 1 and large < set(codes[0].inputs)


def test_adam_moves_a_weight_and_its_moments_in_one_loop(codes):
    adam = frl.optim.adam()

    def step(state, gradient):
        return adam.update(gradient, state[1], state[0], 0.1)

    state = SQUARE, adam.init(SQUARE)
    assert_close(frl.jit(step, donate=True)(state, SQUARE.cos()), step(state, SQUARE.cos()))
    large = [[x for x, _ in call.arguments if x and x.size == 361] for call in codes[0].calls]
    assert [len(own) for own in large if own] == [4]
