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


def taped(run, inputs=1, constants=(), members=None):
    examples = [torch.empty(1, 4) for _ in range(inputs)]
    return tape.Tape(tape.Recording(run, examples, constants), members)


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_each_member_gets_its_own_rows_and_results_are_fresh():
    play = taped(lambda xs: [add(add(*xs), xs[0]), xs[1]], inputs=2, members=5)
    tens = 10 * ROWS
    (first, passed), (second, _) = play([ROWS, tens]), play([tens, ROWS])
    assert torch.equal(first, 12 * ROWS) and torch.equal(second, 21 * ROWS) and passed is tens


def test_members_share_constants_which_are_read_at_every_call():
    table = ROWS.clone()
    second, fourth = table[1:2], table[3:4]
    play = taped(lambda xs: [add(add(xs[0], second), fourth)], constants=[second, fourth], members=5)
    assert torch.equal(play([ROWS])[0], ROWS + ROWS[1] + ROWS[3])
    table.untyped_storage().resize_(1 << 20)
    table.mul_(2)
    assert torch.equal(play([ROWS])[0], ROWS + 2 * (ROWS[1] + ROWS[3]))


def test_views_keep_their_offsets_and_an_overwritten_input_counts_as_written():
    play, x = (
        taped(lambda xs: [add(xs[0][0, :2], xs[0][0, 2:], xs[0][0, 2:]), xs[0]][1:], members=5),
        ROWS + 0,
    )
    assert play([x])[0] is x and x._version == 1
    assert torch.equal(x, torch.cat([ROWS[:, :2], ROWS[:, :2] + ROWS[:, 2:]], 1))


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
        (lambda xs: [xs[0].view(4)], "shares its memory"),
        (lambda xs: [add(xs[0], xs[0])[:, 1:]], "shares its memory"),
        (lambda xs: [y := add(xs[0], xs[0]), y.view(4)], "shares its memory"),
    ],
)
def test_what_a_tape_would_get_wrong_is_refused(run, cause, mode):
    with mode(), pytest.raises(tape.UnrecordableError, match=cause):
        taped(run)


def test_an_empty_constant_is_refused():
    with pytest.raises(tape.UnrecordableError, match="empty constant"):
        taped(lambda xs: [add(xs[0], ROWS[:1])], constants=[ROWS[:1], ROWS[5:]])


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
