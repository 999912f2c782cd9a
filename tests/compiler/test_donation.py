"""Donation and graph replay keep the same promises. A fake recording stands in for a CUDA graph."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import tree
from functional_rl._compiler import cuda, program, tracing
from functional_rl._scan.layout import flatten


def record(call):
    """Like a CUDA graph: it runs once to warm up, and every replay writes to the same outputs."""
    outputs = call()

    def replay():
        for output, value in zip(outputs, call(), strict=True):
            output.copy_(value)

    return replay, outputs


def recorded(fn, args, donate, record):
    call = tracing.Call(fn, *flatten((args, {})), torch.device("cpu"), donate)
    trace = tracing.trace(call, None)
    constants = list(trace.constants.values())
    built = program.build(trace, constants, call.device, donate=donate)
    return trace.layout, cuda.Replayed(built.run, built.reads, built.donated, call.tensors, constants, record)


def replayed(fn, *, donate):
    made = []

    def call(*args):
        made.extend(() if made else recorded(fn, args, donate, record))
        return made[0].fill(made[1](flatten(args)[0]))

    return call


def update(state, x):
    return {**state, "a": state["b"], "b": state["a"] + state["rate"] * x, "count": state["count"] + 1}


CYCLE = frl.Cycle(lambda state, x: (state, x.expand(3, 2)), update, update)
X = torch.tensor([1.0, -2.0])
steps = pytest.mark.parametrize("step", [update, CYCLE], ids=["function", "cycle"])
compilers = pytest.mark.parametrize("compiler", [frl.jit, replayed], ids=["cpu", "replayed"])


def start(value=0.0):
    shared = torch.full((2,), value)
    return {"a": shared, "b": shared, "count": torch.tensor(0), "rate": torch.tensor(0.5 + value)}


@compilers
@steps
def test_without_donation_every_kept_state_stays_right(compiler, step):
    run, states, expected = compiler(step, donate=False), [start()], [start()]
    for i in range(5):
        states.append(run(states[-1], X * i))
        expected.append(step(expected[-1], X * i))
    assert_close(run(start(7.0), X), step(start(7.0), X))
    assert_close(run(states[2], X), step(expected[2], X))
    assert_close(states, expected)


@compilers
@steps
def test_donation_reuses_memory_and_spares_the_first_state(compiler, step):
    run, first = compiler(step, donate=True), start()
    state, expected = run(first, X), step(first, X)
    addresses = tree.map(torch.Tensor.data_ptr, state)
    for i in range(4):
        state, expected = run(state, X * i), step(expected, X * i)
        assert_close(state, expected)
    assert tree.map(torch.Tensor.data_ptr, state) == addresses
    assert_close(first, start())


@compilers
@steps
def test_two_runs_may_take_turns_at_one_donating_function(compiler, step):
    run, states, expected = compiler(step, donate=True), [start(), start(7.0)], [start(), start(7.0)]
    for turn in [0, 1, 1, 0, 0, 1, 0]:
        states[turn], expected[turn] = run(states[turn], X), step(expected[turn], X)
        assert_close(states, expected)


@compilers
@steps
@pytest.mark.parametrize(
    "edit",
    [
        lambda s: {**s, "rate": torch.tensor(3.0)},
        lambda s: {**s, "a": s["b"], "b": s["a"]},
        lambda s: {**s, "a": s["b"]},
        lambda s: {**s, "rate": s["rate"].add_(1)},
    ],
    ids=["replaced", "swapped", "tied", "written"],
)
def test_a_donated_state_may_be_edited_between_calls(compiler, step, edit):
    run, state, expected = compiler(step, donate=True), start(), start()
    for _ in range(3):
        state, expected = edit(run(state, X)), edit(step(expected, X))
        assert_close(state, expected)


@compilers
@steps
def test_another_argument_may_be_part_of_the_donated_state(compiler, step):
    run, state, expected = compiler(step, donate=True), start(1.0), start(1.0)
    for _ in range(3):
        state, expected = run(state, state["b"][:]), step(expected, expected["b"])
        assert_close(state, expected)


@compilers
@steps
@pytest.mark.parametrize("keep", [lambda x: x[1:], torch.Tensor.detach], ids=["slice", "alias"])
def test_a_view_of_a_result_that_is_not_given_back_never_changes(compiler, step, keep):
    run, kept, expected = compiler(step, donate=True), [], []
    for value in range(4):
        state = run(run(start(float(value)), X), X)
        kept.append(keep(state["b"]))
        expected.append(keep(step(step(start(float(value)), X), X)["b"]))
    assert_close(kept, expected)


def test_views_that_are_kept_cost_one_more_recording_and_the_rest_is_still_lent():
    recordings = []
    layout, run = recorded(update, (start(), X), True, lambda call: recordings.append(call) or record(call))

    def call(state):
        return layout.fill(run(flatten((state, X))[0]))

    call(call(start()))
    call(start())
    assert len(recordings) == 1
    kept = [call(start())["b"][1:] for _ in range(4)]
    state = call(start())
    assert len(recordings) == 2 and call(state)["a"] is state["a"]
    assert_close(kept, [update(start(), X)["b"][1:]] * 4)


@compilers
def test_a_donated_state_never_adopts_another_argument(compiler):
    run, x = compiler(lambda state, x: x, donate=True), X.clone()
    assert run(run(torch.zeros(2), x), -x).tolist() == [-1, 2] and torch.equal(x, X)


def test_a_state_made_in_inference_mode_can_be_donated_outside_it():
    run = frl.jit(update, donate=True)
    with torch.inference_mode():
        state = run(start(), X)
    assert_close(run(state, X), update(update(start(), X), X))


def test_a_replay_draws_new_noise_for_each_key():
    draw = replayed(frl.random.normal, donate=False)
    keys = frl.split(frl.key(0), 100)
    assert_close(torch.stack([draw(key) for key in keys]), frl.random.normal(keys))


def test_a_recording_keeps_its_constants_alive():
    held = [X.clone()]
    # A CUDA graph, unlike `record`, holds no reference to what it recorded.
    _, recording = recorded(lambda x: x + held[0], (X,), False, lambda call: (lambda: None, call()))
    alive = weakref.ref(held.pop())
    gc.collect()
    assert alive() is not None and recording([X])[0].tolist() == [2, -4]


def test_a_capture_leaves_cudnn_and_the_garbage_collector_as_it_found_them(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    with pytest.raises(KeyError), cuda.repeatable_cudnn(), cuda.without_garbage_collection():
        assert cudnn.deterministic and not cudnn.benchmark and not gc.isenabled()
        raise KeyError
    assert cudnn.benchmark and not cudnn.deterministic and gc.isenabled()
