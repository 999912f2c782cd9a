"""Several steps in a row from a data set, its signals, and its share of a replay's batch."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import functional_rl as frl
from functional_rl.data.datasets.episode_ends import with_every_end
from functional_rl.data.datasets.mix import DatasetMix

ROWS = np.arange(7.0)
# Row i observes i, pays i + 1 and costs 10 (i + 1). Row 2 terminates, and rows 4 and 6 reach a time limit.
COLUMNS = {
    "observations": ROWS[:, None],
    "actions": np.zeros((7, 1)),
    "rewards": ROWS + 1,
    "next_observations": ROWS[:, None] + 1,
    "terminals": ROWS == 2,
    "timeouts": np.isin(ROWS, [4, 6]),
}
COSTS = 10 * (ROWS + 1)
SPACES = Box(-9, 9, (1,)), Box(-1, 1, (1,))
KEYS = frl.split(frl.key(0), 2)


def load(source=None, signals=("cost",)):
    return frl.data.load_dataset(source or {**COLUMNS, "costs": COSTS}, *SPACES, signals=signals)


def replay_of(data, kind=frl.data.Replay, shift=0, extras=(), **ahead):
    """Each of two members has the rows of `data`."""
    rows = data.transitions._replace(obs=data.transitions.obs + shift, extras=extras)
    steps = [frl.tree.map(lambda x: x.expand(2, 1, *x.shape), frl.tree.take(rows, i)) for i in range(7)]
    replay = kind(steps[0], 7, **ahead)
    for step in steps:
        replay.add(step)
    return replay


def test_three_steps_stop_at_the_end_of_their_episode():
    batch = frl.tree.take(load().sample(KEYS, (64,), n_step=3), 0)
    row = batch.obs[:, 0].long()
    later = torch.tensor([[2.0, 3], [3, 0], [0, 0], [5, 0], [0, 0], [7, 0], [0, 0]])[row]
    assert len(row.unique()) == 7 and torch.equal(batch.later_rewards, later)
    assert torch.equal(batch.later_signals["cost"], 10 * later)
    assert torch.equal(batch.steps, torch.tensor([3, 2, 1, 2, 1, 2, 1])[row])
    assert torch.equal(batch.next_obs[:, 0], torch.tensor([3.0, 3, 3, 5, 5, 7, 7])[row])
    assert torch.equal(batch.terminated, row < 3)


@pytest.mark.parametrize("ahead", [{}, {"n_step": 3}, {"sequence_length": 4}])
def test_compiled_rows_are_those_of_a_replay_for_any_slice_of_the_members(ahead):
    data = load()
    expected = replay_of(data, **ahead).sample(KEYS, (2, 16))
    sample = frl.jit(functools.partial(data.sample, shape=(2, 16), **ahead))
    for member in (slice(0, 1), slice(1, 2)):
        frl.testing.assert_trees_equal(sample(KEYS[member]), frl.tree.take(expected, member))
    frl.testing.assert_trees_equal(data.sample(KEYS, (2, 16), **ahead), expected)


@pytest.mark.parametrize(
    "ahead", [{"n_step": 0}, {"sequence_length": -1}, {"n_step": 2, "sequence_length": 2}]
)
def test_bad_lengths_are_refused(ahead):
    with pytest.raises(frl.InputError, match=next(iter(ahead))):
        load().sample(KEYS, (2,), **ahead)


def test_shuffled_rows_are_not_joined_in_silence():
    data = load({key: column[[1, 0, 2, 3, 4, 5, 6]] for key, column in COLUMNS.items()}, ())
    with pytest.raises(frl.InputError, match="in 2 of the data set's 7 rows"):
        data.sample(KEYS, (2,), n_step=2)


@pytest.mark.parametrize("kind", [frl.data.Replay, frl.data.PrioritizedReplay])
@pytest.mark.parametrize("ahead", [{}, {"n_step": 3}, {"sequence_length": 4}])
def test_a_data_set_fills_the_first_rows_of_any_replay(kind, ahead):
    data, memory = load(), {"memory": torch.ones(7, 3)}
    batch = replay_of(data, kind, 100, memory, **ahead).sample(KEYS, (2, 8))
    batch = batch._replace(weight=frl.tree.map(lambda x: x / 2, batch.weight))
    mixed = DatasetMix(data, 0.25).mixed(batch, KEYS)
    first, rest = (frl.tree.map(lambda x, at=at: x[:, :, at], mixed) for at in (slice(2), slice(2, 8)))
    frl.testing.assert_trees_equal(rest, frl.tree.map(lambda x: x[:, :, 2:], batch))
    expected = replay_of(data, **ahead).sample(frl.random.fold_in(KEYS, 0), (2, 2))
    if kind is frl.data.PrioritizedReplay and "sequence_length" not in ahead:
        expected = expected._replace(weight=torch.ones(2, 2, 2))
    zeros = {"memory": torch.zeros(*first.reward.shape, 3)}
    frl.testing.assert_trees_equal(first, expected._replace(extras=zeros))


def test_a_mix_refuses_what_a_data_set_cannot_know():
    data = load()
    with pytest.raises(frl.InputError, match="stores 'mask'"):
        DatasetMix(data, 0.5).mixed(
            replay_of(data, extras={"mask": torch.ones(7)}).sample(KEYS, (1, 4)), KEYS
        )
    with pytest.raises(frl.InputError, match="lacks the signal 'cost'"):
        DatasetMix(load(signals=()), 0.5).mixed(data.sample(KEYS, (1, 4)), KEYS)
    assert DatasetMix(data, 0.5).mixed(load(signals=()).sample(KEYS, (1, 4)), KEYS).signals == ()


@pytest.mark.parametrize("key", ["signals/cost", "infos/cost", "cost", "costs"])
@pytest.mark.parametrize("kind", ["flat", "nested", "npz", "h5"])
def test_a_signal_is_read_under_each_key(tmp_path, kind, key):
    source, path = {**COLUMNS, key: COSTS[:, None]}, tmp_path / f"data.{kind}"
    if kind == "nested" and "/" in key:
        source = {**COLUMNS, key.split("/")[0]: {"cost": torch.tensor(COSTS), "text": "unread"}}
    elif kind == "npz":
        np.savez(path, **source)
    elif kind == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(source)
    source = path if path.exists() else source
    frl.testing.assert_trees_equal(load(source).transitions.signals, {"cost": torch.tensor(COSTS).float()})
    frl.testing.assert_trees_equal(load(source, ()).transitions, load(COLUMNS, ()).transitions)
    with pytest.raises(frl.InputError, match="the signal 'risk' is missing"):
        load(source, ["risk"])


def test_a_signal_is_read_from_episodes_and_loses_the_rows_that_rewards_do(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
        file["num_episodes"] = 2
        for index, rows in enumerate([slice(3), slice(3, 7)]):
            file.update(
                {f"{key}_{index}": COLUMNS[key][rows] for key in ("observations", "actions", "rewards")}
            )
            file.update({f"terminated_{index}": index == 0, f"infos/cost_{index}": COSTS[rows]})
    assert load(tmp_path / "data.h5").transitions.signals["cost"].tolist() == [10, 20, 30, 40, 50, 60]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("at_reset", [[], [99]])
def test_a_signal_is_read_from_minari_without_that_of_the_reset(tmp_path, monkeypatch, at_reset):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((3, 1), np.float32),
        actions=np.zeros((2, 1), np.float32),
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False, False],
        infos={"cost": np.array([*at_reset, 10.0, 20.0])},
    )
    minari.create_dataset_from_buffers(
        "toll-v0", [episode], observation_space=SPACES[0], action_space=SPACES[1]
    )
    assert load("toll-v0").transitions.signals["cost"].tolist() == [10, 20]
    with pytest.raises(frl.InputError, match="the signal 'risk' is missing"):
        load("toll-v0", ["risk"])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"cost": COSTS[:6]}, "signals/cost has 6 rows"),
        ({"cost": np.where(ROWS == 3, np.nan, 0)}, "signals/cost has nan in row 3"),
        ({"cost": np.ones((7, 2))}, "the signal 'cost' has rows of shape"),
        ({"cost": ["high"] * 7}, "signals/cost must be an array of numbers"),
        ({"cost": COSTS, "costs": -COSTS}, "cost and costs differ"),
    ],
)
def test_a_bad_signal_is_refused(more, message):
    with pytest.raises(frl.InputError, match=message):
        load({**COLUMNS, **more})


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize("name", ["cost", "risk/left 5%"])
def test_signals_last_from_a_replay_to_a_file_and_back(tmp_path, suffix, name):
    pytest.importorskip("h5py")
    data = load({**COLUMNS, name: COSTS}, [name])
    # Shifted, no row continues another, so the rows are loaded once more with their ends.
    with_every_end(frl.data.dataset_from_replay(replay_of(data, shift=2), 1, *SPACES)).save(
        tmp_path / f"b.{suffix}"
    )
    assert load(tmp_path / f"b.{suffix}", [name]).transitions.signals[name].tolist() == COSTS.tolist()
