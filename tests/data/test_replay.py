import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl._base import memory
from functional_rl.data import PrioritizedReplay, Replay

KEYS = frl.split(frl.key(0), 2)
both_kinds = pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])


def step(value, members=2, envs=1):
    number = torch.full((members, envs), float(value))
    flag = torch.zeros(members, envs, dtype=torch.bool)
    return frl.Transition(number[..., None], number[..., None], number, flag, number[..., None] + 1, flag)


@both_kinds
@pytest.mark.parametrize(("count", "kept"), [(3, [0, 1, 2]), (5, [0, 1, 2, 3, 4]), (12, [7, 8, 9, 10, 11])])
def test_a_ring_holds_the_latest_rows_and_nothing_else(kind, count, kept):
    replay = kind(step(0), 5)
    for value in range(count):
        replay.add(step(value))
    batch = replay.sample(KEYS, (2, 100))
    assert batch.obs.shape == (2, 2, 100, 1)
    assert [rewards.unique().tolist() for rewards in batch.reward] == [kept, kept]
    assert torch.equal(batch.next_obs[..., 0], batch.reward + 1)


@both_kinds
def test_masked_steps_are_left_out_of_their_own_ring_only(kind):
    replay = kind(step(0), 5)
    for value, valid in enumerate([[True, True], [False, True], [False, False]]):
        replay.add(step(value), np.array(valid)[:, None])
    assert [rewards.unique().tolist() for rewards in replay.sample(KEYS, (50,)).reward] == [[0], [0, 1]]


@both_kinds
def test_a_member_samples_what_it_would_alone(kind):
    together, alone = kind(step(0), 9), kind(step(0, members=1), 9)
    for value in range(7):
        together.add(step(value))
        alone.add(step(value, members=1))
    assert torch.equal(together.sample(KEYS, (20,)).reward[1], alone.sample(KEYS[1:], (20,)).reward[0])


@pytest.mark.parametrize("on_disk", [False, True])
def test_trees_are_stored_with_bytes_kept_and_doubles_cast(on_disk, tmp_path):
    obs = {"image": torch.full((2, 1, 3, 3), 255).byte(), "rest": (torch.ones(2, 1).double(),)}
    added = step(0)._replace(obs=obs, next_obs=obs, extras={"head": torch.full((2, 1), 4)})
    replay = Replay(added, 4, directory=tmp_path if on_disk else None)
    replay.add(added)
    batch = replay.sample(KEYS, (1,))
    assert (batch.obs["image"].dtype, batch.obs["rest"][0].dtype) == (torch.uint8, torch.float32)
    torch.testing.assert_close(frl.tree.leaves(batch), frl.tree.leaves(added), check_dtype=False)


@both_kinds
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("n_step", "capacity"), [(2, 200), (3, 23), (5, 6)])
def test_n_step_rows_match_a_plain_loop(fill, tmp_path, kind, on_disk, n_step, capacity):
    replay, history = fill(kind, capacity=capacity, n_step=n_step, directory=tmp_path if on_disk else None)
    batch, gammas = replay.sample(KEYS, (60,)), [0.5, 0.9]
    folded = frl.ops.fold_steps(batch.reward, batch.later_rewards, batch.steps, torch.tensor(gammas)[:, None])
    for member, index in np.ndindex(2, 60):
        owner, env, start = batch.obs[member, index].int().tolist()
        total, discount = 0.0, 1.0
        for last in history[member][env][start : start + n_step]:
            total, discount = total + discount * last.reward.item(), discount * gammas[member]
            if last.terminated or last.truncated:
                break
        assert owner == member
        assert [x[member, index].item() for x in folded] == pytest.approx([total, discount])
        for name in ("next_obs", "terminated", "truncated"):
            assert getattr(batch, name)[member, index].tolist() == getattr(last, name).tolist()


def test_rows_on_disk_equal_rows_in_memory_and_leave_no_file(fill, tmp_path):
    folder = tmp_path / "not" / "yet" / "made"
    batches = [fill(n_step=3, directory=place)[0].sample(KEYS, (30,)) for place in (None, folder)]
    torch.testing.assert_close(*map(frl.tree.leaves, batches), rtol=0, atol=0)
    assert list(folder.iterdir()) == []


def test_a_replay_on_disk_may_exceed_memory(tmp_path, monkeypatch):
    free = memory.free_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda place: free(place) if place == tmp_path else 999)
    with pytest.raises(frl.InputError, match="keep it on disk"):
        Replay(step(0), 1000)
    assert Replay(step(0), 1000, directory=tmp_path).capacity == 1000


@both_kinds
def test_a_replay_that_cannot_fit_is_refused(kind, tmp_path):
    with pytest.raises(frl.InputError, match=r"needs .*B, but only .* of memory"):
        kind(step(0), 10**14)
    with pytest.raises(frl.InputError, match="of disk space"):
        kind(step(0), 10**14, directory=tmp_path)


def test_bookkeeping_counts_towards_the_size(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda place: 2 * 1000 * 20)
    assert Replay(step(0), 1000).capacity == 1000
    with pytest.raises(frl.InputError, match="needs"):
        Replay(step(0), 1000, n_step=3)


@both_kinds
@pytest.mark.parametrize("on_disk", [False, True])
def test_jitted_sampling_sees_later_inserts_without_compiling_again(kind, on_disk, tmp_path, monkeypatch):
    compiles = []
    monkeypatch.setattr("functional_rl.transforms.jit.compile_listeners", [compiles.append])
    replay = kind(step(0), 4, n_step=2, directory=tmp_path if on_disk else None)
    sample = frl.jit(lambda keys: replay.sample(keys, (40,)))
    for value in range(7):
        replay.add(step(value))
        batch = sample(KEYS)
        assert batch.reward.max() == value
        torch.testing.assert_close(frl.tree.leaves(batch), frl.tree.leaves(replay.sample(KEYS, (40,))))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda r: r.sample(KEYS, (1,)), "empty"),
        (lambda r: r.sample(KEYS[0], (1,)), "one key per member"),
        (lambda r: r.add(step(0, envs=2)), r"obs must have shape \[2, 1, 1\]"),
        (lambda r: r.add(step(0)._replace(truncated=())), "fields"),
        (lambda r: r.add(step(0), np.ones(2, bool)), r"valid must have shape \[2, 1\]"),
        (lambda r: Replay(step(0, envs=3), 5), "capacity"),
        (lambda r: Replay(step(0), 5, n_step=0), "n_step"),
        (lambda r: Replay(step(0)._replace(truncated=()), 5, n_step=2), "truncated"),
        (lambda r: Replay(frl.tree.take(step(0), 0), 5), "members, environments"),
        (lambda r: Replay(step(0), 5, directory=__file__), "cannot keep a replay in"),
    ],
)
def test_misuse_is_named_and_stores_nothing(misuse, message):
    replay = Replay(step(0), 5)
    with pytest.raises(frl.InputError, match=message):
        misuse(replay)
    assert replay.sizes.tolist() == [0, 0]


def test_floats_are_not_truncated_to_an_examples_integers():
    replay = Replay(step(0)._replace(reward=torch.zeros(2, 1, dtype=torch.int64)), 4)
    with pytest.raises(frl.InputError, match=r"reward is stored as torch\.int64"):
        replay.add(step(0.9))
