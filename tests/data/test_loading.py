import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

import functional_rl as frl
from functional_rl._base import memory
from functional_rl.data import load_dataset


def without(columns, *keys):
    return {key: value for key, value in columns.items() if key not in keys}


def assert_same(a, b):
    torch.testing.assert_close(*(frl.tree.named_leaves(x.transitions) for x in (a, b)), rtol=0, atol=0)
    assert (a.observation_space, a.action_space) == (b.observation_space, b.action_space)
    assert a.episode_returns.tolist() == b.episode_returns.tolist()


def where(flags):
    return flags.nonzero()[:, 0].tolist()


def test_time_outs_stay_apart_from_terminations(columns):
    data = load_dataset(columns)
    assert len(data) == 12
    assert (where(data.transitions.terminated), where(data.transitions.truncated)) == ([7], [4, 11])
    assert data.episode_returns.tolist() == [10, 18, 38]
    assert data.reference_scores is None


def test_next_observations_are_never_borrowed_from_the_next_episode(columns):
    data = load_dataset(without(columns, "next_observations"))
    rows = data.transitions
    assert rows.reward.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert rows.next_obs[:, 1].tolist() == [1, 2, 3, 4, 6, 7, 7, 9, 10, 11]
    assert torch.equal(rows.next_obs[:, 0], rows.obs[:, 0])
    assert (where(rows.terminated), where(rows.truncated)) == ([6], [3, 9])
    assert data.episode_returns.tolist() == [10, 18, 38]


def test_five_steps_without_a_last_observation_give_four_transitions(columns):
    five = {key: value[:5] for key, value in without(columns, "next_observations").items()}
    assert len(load_dataset(five)) == 4
    assert len(load_dataset(without(five, "timeouts"), ends_at_terminals=True)) == 4


def test_a_step_with_both_flags_is_a_termination(columns):
    columns["timeouts"][7] = True
    rows = load_dataset(without(columns, "next_observations")).transitions
    assert rows.reward[rows.terminated].tolist() == [7]
    assert not rows.truncated[5]


def test_missing_time_outs_are_found_where_observations_do_not_join(columns):
    assert_same(load_dataset(without(columns, "timeouts")), load_dataset(columns))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(np.float64),
        lambda x: x[:, None] if x.ndim == 1 else x,
        lambda x: x.squeeze(),
        lambda x: x.astype(np.int8) if x.dtype == bool else x,
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        np.ndarray.tolist,
        torch.from_numpy,
    ],
)
def test_ordinary_variations_load_the_same(columns, change):
    assert_same(load_dataset({key: change(value) for key, value in columns.items()}), load_dataset(columns))


def test_the_callers_arrays_are_neither_changed_nor_shared(columns):
    columns["timeouts"][-1] = False
    data, again = load_dataset(columns), load_dataset({key: x.copy() for key, x in columns.items()})
    assert not columns["timeouts"][-1]
    for value in columns.values():
        value[:] = 0
    assert_same(data, again)


def write(path, columns):
    if path.suffix == ".npz":
        np.savez_compressed(path, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return path


@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.hdf5"])
def test_d4rl_files_load_and_their_other_keys_are_ignored(columns, tmp_path, name):
    others = {"infos/qpos": np.full(3, np.nan), "metadata/algorithm": np.bytes_("SAC")}
    assert_same(load_dataset(str(write(tmp_path / name, columns | others))), load_dataset(columns))


def test_both_d3rlpy_layouts_load(columns, tmp_path):
    columns = without(columns, "next_observations")
    ends = (columns["terminals"] | columns["timeouts"]).astype(np.float32)
    flat = without(columns, "timeouts") | {"episode_terminals": ends, "discrete_action": False}
    by_episode = {"num_episodes": 3, "version": "2.1"}
    for index, rows in enumerate([slice(0, 5), slice(5, 8), slice(8, 12)]):
        by_episode |= {f"{key}_{index}": columns[key][rows] for key in ("observations", "actions")}
        by_episode |= {f"rewards_{index}": columns["rewards"][rows, None], f"terminated_{index}": index == 1}
    assert_same(load_dataset(write(tmp_path / "1.h5", flat)), load_dataset(columns))
    assert_same(load_dataset(write(tmp_path / "2.h5", by_episode)), load_dataset(columns))

    for index in range(3):
        first, second = by_episode.pop(f"observations_{index}").T
        by_episode |= {f"observations_{index}_0": first, f"observations_{index}_1": second}
    parts = columns | {"observations": tuple(columns["observations"].T)}
    assert_same(load_dataset(write(tmp_path / "3.h5", by_episode)), load_dataset(parts))
    with pytest.raises(frl.InputError, match="actions_2 is missing"):
        load_dataset(write(tmp_path / "4.h5", without(by_episode, "actions_2")))
    with pytest.raises(frl.InputError, match="actions has 2 rows in episode 1, but rewards has 3"):
        load_dataset(write(tmp_path / "5.h5", by_episode | {"actions_1": np.zeros((2, 1))}))


@pytest.mark.parametrize(
    ("more", "space"),
    [
        ({"actions": np.full(12, 0.3)}, Box(-1, 1, (1,))),
        ({"actions": np.tile([0.5, -2.5], (12, 1))}, Box(np.float32([-1, -2.5]), np.float32([1, 2.5]))),
        ({"actions": np.arange(12)[:, None] % 3}, Discrete(3)),
        ({"actions": np.arange(12) % 3 - 1}, Discrete(3, start=-1)),
        ({"actions": np.arange(12.0) % 2, "discrete_action": True}, Discrete(2)),
    ],
)
def test_action_spaces_are_inferred(columns, more, space):
    data = load_dataset(columns | more)
    assert data.action_space == space
    assert all(space.contains(action) for action in data.transitions.action.numpy())


def test_observation_spaces_are_inferred(columns):
    obs = {"image": np.zeros((12, 2, 2), np.uint8), "rest": (np.arange(12), np.zeros((12, 3)))}
    data = load_dataset(without(columns, "next_observations") | {"observations": obs})
    rest = Tuple([Box(-np.inf, np.inf, (size,)) for size in (1, 3)])
    assert data.observation_space == Dict(image=Box(0, 255, (2, 2), np.uint8), rest=rest)
    assert [x.dtype for x in frl.tree.leaves(data.transitions.next_obs)] == [
        torch.uint8,
        *[torch.float32] * 2,
    ]


def test_an_action_rounded_past_its_bound_is_clipped(columns):
    columns["actions"][3] = 1 + 1e-6
    assert load_dataset(columns, action_space=Box(-1, 1, (1,))).transitions.action[3] == 1


@pytest.mark.parametrize(
    ("key", "row", "value", "message"),
    [
        ("observations", 3, np.nan, "observations has nan in row 3"),
        ("next_observations", 4, -np.inf, "next_observations has -inf in row 4"),
        ("rewards", 9, 1e39, r"rewards has 1e\+39 in row 9"),
        ("actions", 2, np.nan, "actions has nan in row 2"),
        ("actions", 6, 1.5, "actions has 1.5 in row 6, outside Box"),
        ("terminals", 1, 0.5, "terminals has 0.5 in row 1, but a flag is 0 or 1"),
        ("timeouts", 2, -1, "timeouts has -1.0 in row 2"),
        ("episode_terminals", 7, 0, "terminals has True in row 7, but episode_terminals"),
        ("episode_terminals", 4, 0, "timeouts has True in row 4, but episode_terminals"),
        ("episode_terminals", 2, 1, "episode_terminals has True in row 2, but neither"),
    ],
)
def test_a_bad_value_is_named_with_its_key_and_row(columns, key, row, value, message):
    columns["episode_terminals"] = columns["terminals"] | columns["timeouts"]
    columns[key] = columns[key].astype(np.float64)
    columns[key][row] = value
    with pytest.raises(frl.InputError, match=message):
        load_dataset(columns, action_space=Box(-1, 1, (1,)))


@pytest.mark.parametrize(
    ("more", "arguments", "message"),
    [
        ({"actions": np.zeros((11, 1))}, {}, "actions has 11 rows, but rewards has 12"),
        ({"rewards": np.zeros((12, 2))}, {}, r"rewards has rows of shape \[2\]"),
        ({"rewards": np.array(["1"] * 12)}, {}, "rewards must be an array of numbers"),
        ({"rewards": 1.0}, {}, "rewards must be an array of numbers"),
        ({"timeouts": None}, {}, "timeouts must be"),
        ({"actions": {"a": np.zeros(12)}}, {}, "actions must be one array"),
        ({"actions": [[1], [1, 2]]}, {}, "actions is not an array"),
        ({"next_observations": np.zeros((12, 3))}, {}, r"next_observations has rows of shape \[3\]"),
        ({}, {"observation_space": gym.make("Pendulum-v1").observation_space}, r"shape \[2\].*needs \[3\]"),
        ({}, {"observation_space": Dict(a=Box(0, 1, (2,)))}, "observations does not have the structure"),
        ({}, {"observation_space": Box(0, 10, (2,), np.uint8)}, "observations has 11.0 in row 11, outside"),
        ({}, {"observation_space": Text(3)}, "Text"),
        ({}, {"action_space": MultiDiscrete([3])}, "MultiDiscrete"),
        ({}, {"action_space": Discrete(3)}, "in row 1, but Discrete.3. holds whole numbers"),
        ({"actions": np.arange(12)}, {"action_space": Discrete(3)}, "actions has 3 in row 3, outside"),
        ({}, {"reference_scores": (5, 5)}, "reference_scores"),
    ],
)
def test_a_bad_column_or_argument_is_named(columns, more, arguments, message):
    with pytest.raises(frl.InputError, match=message):
        load_dataset(columns | more, **arguments)


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "terminals"])
def test_a_missing_key_is_named(columns, key):
    with pytest.raises(frl.InputError, match=f"key {key} is missing; found .*timeouts"):
        load_dataset(without(columns, key))


def test_data_without_a_transition_is_refused(columns):
    with pytest.raises(frl.InputError, match="is empty"):
        load_dataset({key: value[:0] for key, value in columns.items()})
    with pytest.raises(frl.InputError, match="no transition is left"):
        load_dataset(without(columns, "next_observations") | {"timeouts": np.ones(12), "terminals": [0] * 12})


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_a_truncated_file_is_named(columns, tmp_path, name, share):
    path = write(tmp_path / name, columns)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(frl.InputError, match=f"{name}: the file is cut short"):
        load_dataset(path)


def test_pickles_and_unknown_sources_are_refused(columns, tmp_path):
    path = write(tmp_path / "a.npz", columns | {"rewards": columns["rewards"].astype(object)})
    with pytest.raises(frl.InputError, match="rewards cannot be read as a plain array"):
        load_dataset(path)
    with pytest.raises(frl.InputError, match="must end in"):
        load_dataset(path.rename(tmp_path / "a.pkl"))
    with pytest.raises(frl.InputError, match="no such file"):
        load_dataset(path)
    with pytest.raises(frl.InputError, match="a mapping of arrays"):
        load_dataset([columns])


def test_a_file_larger_than_memory_is_refused_before_it_is_read(columns, tmp_path, monkeypatch):
    with h5py.File(write(tmp_path / "a.h5", without(columns, "observations")), "a") as file:
        file.create_dataset("observations", (10**13, 2), np.float32, chunks=True)
    with pytest.raises(frl.InputError, match=r"needs 160\.0 TB"):
        load_dataset(tmp_path / "a.h5")
    monkeypatch.setattr(memory, "free_bytes", lambda place: 100)
    with pytest.raises(frl.InputError, match="only 100 bytes of memory"):
        load_dataset(write(tmp_path / "a.npz", columns))


def test_the_inner_file_of_a_minari_set_points_to_its_folder(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        for index in range(50):
            file.create_group(f"episode_{index}").update(observations=np.zeros((3, 1)), rewards=np.ones(2))
    with pytest.raises(frl.InputError, match=r"Minari.*folder") as caught:
        frl.data.load_dataset(tmp_path / "main_data.hdf5")
    assert "episode_49" not in str(caught.value)
