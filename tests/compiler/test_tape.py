"""Tapes of one small kernel, so that each rule is tested without Inductor."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from functional_rl._compiler.cpu import native, tape

ADD = native.Library().add(
    ["const float*", "const float*", "float*", "int64_t"],
    """
#include <cstdint>
#include <stdexcept>
extern "C" void kernel(const float* a, const float* b, float* out, int64_t count) {
    if (a[0] == -1) throw std::runtime_error("minus one");
    for (int64_t i = 0; i < count; i++) out[i] = a[i] + b[i];
}
""",
)
ROWS = torch.arange(20.0).view(5, 4)
OUTSIDE = torch.ones(1, 4)


def add(a, b, out=None):
    if out is None:
        # As in Inductor's code, this allocation is no operator.
        out = torch._C._dynamo.guards._empty_strided_cpu(tuple(a.shape), a.stride(), a.dtype)
    ADD(a, b, out, a.numel())
    return out


def taped(run, inputs=1, members=None):
    """With `members`, `run` is for one row, and the tape runs it on each in parallel."""

    def for_each(*stacks):
        out = torch._C._dynamo.guards._empty_strided_cpu((members, 4), (4, 1), torch.float32)
        rows = [x.unsqueeze(1) for x in (out, *stacks)]
        tape.repeat(lambda rows: tape.copy(rows[:1], run(rows[1:])), rows, members, True)
        return [out]

    examples = [torch.empty(members or 1, 4, device="meta") for _ in range(inputs)]
    play = tape.Tape.of(tape.Recording(for_each if members else lambda *xs: run(xs), examples))
    return lambda xs: play(*xs)


@pytest.fixture(autouse=True)
def three_threads(use_threads):
    use_threads(3)


def test_each_member_gets_its_own_rows_and_results_are_fresh():
    play = taped(lambda xs: [add(add(*xs), xs[0])], inputs=2, members=5)
    [first], [second] = play([ROWS, 10 * ROWS]), play([10 * ROWS, ROWS])
    assert torch.equal(first, 12 * ROWS) and torch.equal(second, 21 * ROWS)


def test_views_keep_their_offsets_and_an_overwritten_input_counts_as_written():
    play, x = (
        taped(lambda xs: [add(xs[0][0, :2], xs[0][0, 2:], xs[0][0, 2:]), xs[0]][1:], members=5),
        ROWS + 0,
    )
    assert torch.equal(play([x])[0], x) and x._version == 1
    assert torch.equal(x, torch.cat([ROWS[:, :2], ROWS[:, :2] + ROWS[:, 2:]], 1))


@pytest.mark.parametrize("parallel", [False, True])
def test_what_was_made_before_a_loop_lasts_through_every_round(parallel):
    def run(table):
        twice, out = add(table[0], table[0]), add(table, table)

        def round(rows):
            # Without care, the second sum would take the memory of `twice` once the first has read it.
            total = add(add(add(rows[0], twice), rows[0]), rows[0])
            tape.repeat(
                lambda halves: add(*halves, halves[1]), [total.view(2, 2), rows[1].view(2, 2)], 2, False
            )

        tape.repeat(round, [table, out], 5, parallel)
        return [out]

    expected = 5 * ROWS + 2 * ROWS[0]
    assert torch.equal(run(ROWS)[0], expected)
    assert torch.equal(tape.Tape.of(tape.Recording(run, [ROWS.to("meta")]))(ROWS)[0], expected)


def tangle(seed):
    def run(xs):
        choose, values = random.Random(seed).choice, list(xs)
        for _ in range(25):
            values.append(add(choose(values[-6:]), choose(values)))
        return values[-2:]

    return run


def plays_tangles_right():
    x = ROWS[:1]
    return all(all(map(torch.equal, taped(tangle(seed))([x]), tangle(seed)([x]))) for seed in range(20))


def test_scratch_is_reused_but_never_while_it_is_needed(monkeypatch):
    assert plays_tangles_right()
    monkeypatch.setattr(tape, "_pack", lambda blocks: 64)
    assert not plays_tangles_right()


def test_blocks_of_any_size_overlap_in_memory_or_in_time_but_not_both():
    draw = random.Random(0).randrange
    blocks = [
        tape._Block(draw(4) * draw(333), first, first + draw(8))
        for first in sorted(draw(99) for _ in range(300))
    ]
    span = tape._pack(blocks)
    assert max(x.offset + x.size for x in blocks) == span < sum(x.size for x in blocks) / 4
    for i, late in enumerate(blocks):
        for early in blocks[:i]:
            apart = early.offset + early.size <= late.offset or late.offset + late.size <= early.offset
            assert apart or not early.size * late.size or early.last < late.first


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda xs: [add(xs[0] * 2, xs[0])], "calls aten.mul"),
        (lambda xs: [add(xs[0][:, ::2].contiguous(), xs[0])], "calls aten.clone"),
        (lambda xs: [add(xs[0], OUTSIDE)], "other than a kernel"),
        (lambda xs: [OUTSIDE], "other than a kernel"),
        (lambda xs: [xs[0]], "shares its memory"),
        (lambda xs: [xs[0].view(4)], "shares its memory"),
        (lambda xs: [add(xs[0], xs[0])[:, 1:]], "shares its memory"),
        (lambda xs: [y := add(xs[0], xs[0]), y.view(4)], "shares its memory"),
    ],
)
def test_what_a_tape_would_get_wrong_is_refused(run, cause, mode):
    with mode(), pytest.raises(tape.UnrecordableError, match=cause):
        taped(run)


def test_a_members_error_reaches_python_and_the_tape_still_plays():
    play, bad = taped(lambda xs: [add(xs[0], xs[0])], members=5), ROWS.clone()
    bad[3, 0] = -1
    with pytest.raises(RuntimeError, match="minus one"):
        play([bad])
    assert torch.equal(play([ROWS])[0], 2 * ROWS)


def test_python_threads_can_share_a_tape():
    play = taped(lambda xs: [add(add(xs[0], xs[0]), xs[0])], members=5)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda n: torch.equal(play([n * ROWS])[0], 3 * n * ROWS), range(200)))
