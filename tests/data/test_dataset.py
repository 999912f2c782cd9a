import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from scipy.stats import chisquare

import functional_rl as frl
from functional_rl._base import memory
from functional_rl.data import dataset_from_replay, load_dataset

KEYS = frl.split(frl.key(0), 3)
SPACES = Box(0, np.inf, (3,)), Box(0, 1, (1,))


def test_each_member_draws_whole_rows_uniformly_by_its_own_key(columns):
    data = load_dataset(columns)
    batch = data.sample(KEYS, (2, 600))
    assert batch.obs.shape == (3, 2, 600, 2)
    rows = batch.reward.long()
    torch.testing.assert_close(batch, frl.tree.take(data.transitions, rows))
    assert chisquare(rows.flatten().bincount(minlength=12)).pvalue > 0.01
    assert not torch.equal(rows[0], rows[1])
    assert torch.equal(data.sample(KEYS[2:], (2, 600)).reward[0], batch.reward[2])
    torch.testing.assert_close(frl.jit(data.sample)(KEYS, (2, 600)), batch)
    with pytest.raises(frl.InputError, match="one key per member"):
        data.sample(KEYS[0], (4,))


def test_moving_checks_the_room_and_copies_only_to_another_device(columns, monkeypatch):
    data = load_dataset(columns)
    assert data.to("meta").sample(KEYS, (4,)).obs.is_meta
    monkeypatch.setattr(memory, "free_bytes", lambda place: 10)
    assert data.to("cpu") is data
    with pytest.raises(frl.InputError, match="12 rows needs"):
        data.to("meta")


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "new/a.hdf5"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_saved_data_set_loads_back_the_same(columns, tmp_path, name, nested):
    del columns["next_observations"]
    spaces = Box(-np.inf, 20, (2,), np.float64), Box(-3, 2, (1,))
    if nested:
        parts = Tuple([Discrete(12, start=1 + index) for index in range(11)])
        spaces = Dict({"a/b%2F": Box(0, 255, (2, 2), np.uint8), "parts": parts}), Discrete(20)
        image, row = np.full((12, 2, 2), 255, np.uint8), np.arange(12)
        columns["observations"] = {"a/b%2F": image, "parts": tuple(row + 1 + index for index in range(11))}
        columns["actions"] = row
    data = load_dataset(columns, *spaces, reference_scores=(-1, 4))
    data.save(tmp_path / name)
    loaded = load_dataset(tmp_path / name)
    torch.testing.assert_close(loaded.transitions, data.transitions, rtol=0, atol=0)
    assert (loaded.observation_space, loaded.action_space) == spaces
    assert (loaded.episode_returns.tolist(), loaded.reference_scores) == ([10, 18, 38], (-1, 4))
    assert load_dataset(tmp_path / name, reference_scores=(0, 1)).reference_scores == (0, 1)


def test_a_saved_file_has_the_d4rl_keys(columns, tmp_path):
    load_dataset(columns).save(tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        np.testing.assert_equal({key: file[key] for key in columns}, columns)


@pytest.mark.parametrize(("name", "message"), [("a.npz", "exists"), ("a.h5", "exists"), ("a.csv", "end in")])
def test_saving_never_overwrites(columns, tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(frl.InputError, match=message):
        load_dataset(columns).save(tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_a_missing_package_names_the_extra_and_npz_needs_none(columns, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "minari", None)
    load_dataset(columns).save(tmp_path / "a.npz")
    with pytest.raises(frl.InputError, match=r"h5py.*offline extra: pip install h5py"):
        load_dataset(tmp_path / "a.npz").save(tmp_path / "a.h5")
    with pytest.raises(frl.InputError, match=r"minari.*offline extra: pip install h5py"):
        load_dataset("some/set-v0")
    assert not (tmp_path / "a.h5").exists()


@pytest.mark.parametrize(("envs", "capacity"), [(1, 200), (1, 13), (3, 200), (3, 23)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_replay_becomes_its_episodes_in_order(fill, tmp_path, envs, capacity, on_disk):
    directory = tmp_path if on_disk else None
    replay, history = fill(
        frl.data.PrioritizedReplay, envs=envs, capacity=capacity, n_step=3, directory=directory
    )
    data = dataset_from_replay(replay, 1, *SPACES)
    assert len(data) == min(capacity, sum(map(len, history[1])))

    expected, returns = [], [0.0]
    for env, steps in enumerate(history[1]):
        kept = steps[-int((data.transitions.obs[:, 1] == env).sum()) :]
        kept[-1] = kept[-1]._replace(truncated=kept[-1].truncated | ~kept[-1].terminated)
        expected += kept
    for step in expected:
        returns[-1] += step.reward.item()
        returns += [0.0] * bool(step.terminated or step.truncated)
    torch.testing.assert_close(data.transitions, frl.tree.stack(expected), check_dtype=False)
    assert data.episode_returns.tolist() == returns[:-1]


def test_an_empty_replay_or_an_unknown_member_is_refused(fill):
    replay, _ = fill(steps=1)
    with pytest.raises(frl.InputError, match="member must be from 0 to 1"):
        dataset_from_replay(replay, 2, *SPACES)
    with pytest.raises(frl.InputError, match="empty"):
        dataset_from_replay(frl.data.Replay(replay.sample(KEYS[:2], (3,)), 9), 0, *SPACES)
