"""Tapes: their loops, threads and scratch memory, and the calls of torch between them."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl._compiler.cpu import assembly, tape
from functional_rl._scan.trees import by_member

ROWS = torch.arange(20.0).view(5, 4)


@pytest.fixture(autouse=True, params=["torch's threads", "our own threads"])
def three_threads(use_threads, monkeypatch, request):
    use_threads(3)
    # Otherwise short work stays on one thread.
    monkeypatch.setattr(
        "functional_rl._compiler.cpu.pace.Pace.run", lambda pace, work: work(torch.get_num_threads())
    )
    if request.param == "our own threads":
        monkeypatch.setattr(tape, "_open_mp", lambda: 0)


def for_each_member(fn):
    return frl.jit(lambda *stacks: by_member(fn, *stacks))


def test_each_member_gets_its_own_rows_and_results_are_fresh():
    play = for_each_member(lambda a, b: (a + b).cumsum(1) + a)
    first, second = play(ROWS, 10 * ROWS), play(10 * ROWS, ROWS)
    assert torch.equal(first, 11 * ROWS.cumsum(1) + ROWS) and torch.equal(second, first + 9 * ROWS)


def test_an_overwritten_input_counts_as_written():
    play = frl.jit(lambda x: x + 1, donate=True)
    x = play(ROWS)
    before = x._version
    assert play(x) is x and x._version > before and torch.equal(x, ROWS + 2)


@pytest.mark.parametrize("in_parallel", [False, True])
def test_what_was_made_before_a_loop_lasts_through_every_round(in_parallel):
    def run(table):
        totals = table.sum(0)

        def of_row(row):
            # Without care, a later sum would take the memory of `totals` once the first has read it.
            return ((row + totals).cumsum(-1) + row).cumsum(-1).cumsum(-1)

        return (
            by_member(of_row, table) if in_parallel else frl.scan(lambda c, x: (c, of_row(x)), (), table)[1]
        )

    assert torch.equal(frl.jit(run)(ROWS), run(ROWS))


def tangle(seed):
    def run(x):
        choose, values = random.Random(seed).choice, [x]
        for _ in range(25):
            values.append((choose(values[-6:]) + choose(values)).flip(1).cumsum(0) % 7)
        return values[-2:]

    return run


def plays_tangles_right():
    x = ROWS.long()
    return all(all(map(torch.equal, frl.jit(tangle(seed))(x), tangle(seed)(x))) for seed in range(3))


def test_scratch_is_reused_but_never_while_it_is_needed(monkeypatch):
    assert plays_tangles_right()
    monkeypatch.setattr(assembly, "_pack", lambda blocks: 1024)
    assert not plays_tangles_right()


def test_blocks_of_any_size_overlap_in_memory_or_in_time_but_not_both():
    draw = random.Random(0).randrange
    blocks = [
        assembly.Block(draw(4) * draw(333), first, first + draw(8))
        for first in sorted(draw(99) for _ in range(300))
    ]
    span = assembly._pack(blocks)
    assert max(x.offset + x.size for x in blocks) == span < sum(x.size for x in blocks) / 4
    for i, late in enumerate(blocks):
        for early in blocks[:i]:
            apart = early.offset + early.size <= late.offset or late.offset + late.size <= early.offset
            assert apart or not early.size * late.size or early.last < late.first


def test_a_members_error_reaches_python_and_the_tape_still_plays():
    play, places = for_each_member(lambda x, i: x.gather(1, i)), torch.zeros(5, 1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        play(ROWS, places.index_fill(0, torch.tensor(3), 4))
    assert torch.equal(play(ROWS, places), ROWS[:, :1])


def test_python_threads_can_share_a_tape():
    play = for_each_member(lambda x: (x + x).cumsum(1))
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda n: torch.equal(play(n * ROWS), 2 * n * ROWS.cumsum(1)), range(200)))


def test_large_operations_are_shared_and_give_the_same_bits_on_any_number_of_threads(
    use_threads, monkeypatch
):
    def fn(x, rows, key):
        noise = frl.random.normal(key, x.shape)
        sums = x.sum(), x.sum(0), x.amax(1), x.flatten()[1:].exp(), x.index_add(0, rows, noise)
        return *sums, (x @ x.T).tanh(), x.T.sort(stable=True).indices, x.cumsum(0), x[rows] + noise

    shared, encoded = [], tape.encoded
    monkeypatch.setattr(
        tape, "encoded", lambda calls: shared.extend(x.is_shared for x in calls) or encoded(calls)
    )
    inputs = (
        frl.random.normal(frl.key(0), (521, 1031)),
        frl.random.integers(frl.key(1), (521,), 0, 521),
        frl.key(2),
    )
    results = frl.jit(fn)(*inputs)
    assert sum(shared) >= 12
    assert_close(results, fn(*inputs), atol=1e-3, rtol=1e-4)
    for threads in (1, 7):
        use_threads(threads)
        assert_close(frl.jit(fn)(*inputs), results, atol=0, rtol=0)


@torch.library.custom_op("functional_rl_tests::nested", mutates_args=("calls",))
def nested(x: torch.Tensor, calls: torch.Tensor) -> torch.Tensor:
    calls += 1
    return INNER(x)


nested.register_fake(lambda x, calls: torch.empty_like(x))
INNER = frl.jit(lambda x: (x + 1).cumsum(0).cumsum(0)[: len(x) - int(len(x) == 3)])


def test_torch_runs_what_we_cannot_inside_loops_and_may_itself_use_jit():
    def run(x):
        def step(carry, row):
            kept, calls = row.cumsum(0), carry[1].clone()
            spectrum = torch.fft.fft(nested(carry[0] + row, calls)).conj() * 1j
            return (spectrum.imag / 50 + kept, calls), torch.linalg.inv(torch.diag(kept + 1))

        return frl.scan(step, (x[0], torch.zeros(())), x)

    assert_close(frl.jit(run)(ROWS), run(ROWS))


def test_an_operator_that_gives_another_shape_than_it_promised_is_refused():
    with pytest.raises(frl.InputError, match=r"expected .*nested.*\[3\].*gave .*\[2\]"):
        frl.jit(lambda x: nested(x, torch.zeros(())))(torch.ones(3))


def test_a_check_that_torch_makes_is_kept():
    inverse = frl.jit(torch.linalg.inv)
    assert_close(inverse(2 * torch.eye(2)), torch.eye(2) / 2)
    with pytest.raises(torch.linalg.LinAlgError):
        inverse(torch.zeros(2, 2))
