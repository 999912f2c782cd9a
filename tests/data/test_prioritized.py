import pytest
import torch
from scipy.stats import chisquare

import functional_rl as frl
from functional_rl.data import PrioritizedReplay

KEYS = frl.split(frl.key(0), 2)


def filled(size, capacity=None, **options):
    """Two members with `size` rows each, and those rows."""
    zero = torch.zeros(2, size // 2)
    half = frl.Transition(zero, zero, zero, zero.bool(), zero, zero.bool())
    replay = PrioritizedReplay(half, capacity or size, **options)
    return replay, torch.cat([replay.add(half).view(2, -1) for _ in range(2)], 1)


def p_values(replay, rows, priorities):
    drawn = replay.draw(KEYS, (40_000,))
    counts = drawn.flatten().bincount(minlength=2 * replay.capacity)[rows]
    assert counts.sum() == drawn.numel()
    return chisquare(counts, 40_000 * priorities / priorities.sum(1, keepdim=True), axis=1).pvalue


# Trees of one, two and three levels, the last partly empty.
@pytest.mark.parametrize(("size", "capacity"), [(10, 10), (64, 64), (1100, 3000)])
def test_frequencies_fit_priorities_and_not_a_wrong_exponent(size, capacity):
    replay, rows = filled(size, capacity, alpha=0.6)
    errors = frl.random.uniform(frl.key(1), (2, size), 0.2, 5.0).double()
    replay.update_priorities(rows, -errors)
    assert p_values(replay, rows, (errors + 1e-6) ** 0.6).min() > 0.01

    broken, rows = filled(size, capacity, alpha=0.8)
    broken.update_priorities(rows, errors)
    assert p_values(broken, rows, (errors + 1e-6) ** 0.6).max() < 1e-4


def test_frequencies_fit_with_n_steps_on_disk_after_wrapping(fill, tmp_path):
    replay, _ = fill(PrioritizedReplay, capacity=40, n_step=3, directory=tmp_path, alpha=1.0)
    rows = torch.arange(80).view(2, 40)
    rewards = replay.gather(rows).reward.double()
    replay.update_priorities(rows, rewards)
    assert p_values(replay, rows, rewards).min() > 0.01
    batch = replay.sample(KEYS, (200,))
    torch.testing.assert_close(batch.weight, batch.reward**-0.4)


def test_weights_undo_the_bias_within_each_minibatch():
    replay, rows = filled(4, alpha=1.0, beta=0.5)
    replay.update_priorities(rows, torch.tensor([[1.0, 4, 16, 64], [9, 9, 9, 1]]))
    gather = frl.jit(replay.gather)
    expected = torch.tensor([[[1, 0.5], [1, 0.5]], [[1, 1], [1 / 3, 1]]])
    torch.testing.assert_close(gather(rows.view(2, 2, 2)).weight, expected)
    replay.beta.fill_(1.0)
    torch.testing.assert_close(gather(rows.view(2, 2, 2)).weight, expected**2)


def test_a_member_is_never_weighted_against_another():
    replay, rows = filled(4)
    replay.update_priorities(rows, torch.tensor([[1.0], [100.0]]).expand(2, 4))
    assert replay.sample(KEYS, ()).weight.tolist() == [1, 1]


def test_a_batched_update_gives_a_repeated_row_its_largest_error():
    replay, rows = filled(4, alpha=1.0)
    replay.update_priorities(
        rows[:, [0, 0, 1, 0]].view(2, 2, 2), torch.tensor([[0.1, -0.5], [3, 0.2]]).expand(2, 2, 2)
    )
    assert replay.priorities(rows).flatten().tolist() == pytest.approx([0.5, 3, 1, 1] * 2, abs=1e-5)


def test_new_rows_get_their_own_members_highest_priority():
    replay, rows = filled(2, alpha=1.0)
    replay.update_priorities(rows, torch.tensor([[0.1, 7.0], [0.1, 0.2]]))
    new = replay.add(replay.gather(rows[:, :1])._replace(weight=()))
    assert replay.priorities(new).tolist() == pytest.approx([7, 1])


def test_jitted_drawing_sees_later_priorities():
    replay, rows = filled(70, alpha=1.0)
    draw = frl.jit(lambda keys: replay.draw(keys, (20,)))
    for favourite in (3, 69):
        replay.update_priorities(rows, 1e6 * (rows % 70 == favourite))
        assert draw(KEYS).unique().tolist() == [favourite, 70 + favourite]


@pytest.mark.parametrize("error", [torch.nan, torch.inf, 0.0, 1e38])
def test_extreme_errors_leave_every_member_able_to_draw(error):
    replay, rows = filled(40, 100, alpha=1.0)
    before = replay.draw(KEYS, (50,))
    replay.update_priorities(rows[0, ::2], torch.full((20,), error))
    after = replay.draw(KEYS, (50,))
    assert torch.equal(after[1], before[1])
    assert torch.isin(after[0], rows[0]).all()
    assert replay.gather(after).weight.isfinite().all()


def test_bad_arguments_are_named():
    with pytest.raises(frl.InputError, match="alpha and beta"):
        filled(4, alpha=1.5)
    replay, rows = filled(4)
    with pytest.raises(frl.InputError, match="shape of rows"):
        replay.update_priorities(rows, torch.ones(2, 4, 1))
