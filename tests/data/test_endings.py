"""Where a data set's episodes end, under each name for it, and which entries are read."""

import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from minari.data_collector import EpisodeBuffer

import functional_rl as frl
from functional_rl import cli
from functional_rl.data import load_dataset
from tests.data.test_loading import assert_same, where, without, write
from tests.run.toys import train

BC = frl.Recipe("bc", {"hidden": [2]})
ROW = np.arange(12)
ENDS = np.isin(ROW, [4, 7, 11])


@pytest.fixture
def bare(columns):
    return without(columns, "next_observations", "timeouts")


def source(tmp_path, kind, columns):
    return columns if kind == "mapping" else write(tmp_path / f"set.{kind}", columns)


@pytest.mark.parametrize("kind", ["mapping", "npz", "h5"])
@pytest.mark.parametrize("more", [{}, {"dones": ROW == 7}, {"masks": ROW != 7}])
def test_a_source_that_does_not_show_time_outs_is_asked_about(tmp_path, bare, kind, more):
    given = source(tmp_path, kind, bare | more)
    with pytest.raises(frl.InputError, match=r"Add a column timeouts.*--ends-at-terminals"):
        load_dataset(given)
    assert load_dataset(given, ends_at_terminals=True).episode_returns.tolist() == [28, 38]


def test_episodes_of_one_step_need_no_time_outs(bare):
    assert len(load_dataset(bare | {"terminals": ROW >= 0})) == 12


@pytest.mark.parametrize("kind", ["mapping", "npz", "h5"])
def test_other_names_are_read(tmp_path, columns, bare, kind):
    others = {"next_obs": columns["next_observations"], "truncations": columns["timeouts"]}
    others["terminations"] = columns["terminals"]
    assert_same(
        load_dataset(source(tmp_path, kind, without(bare, "terminals") | others)), load_dataset(columns)
    )


@pytest.mark.parametrize(
    "more",
    [
        {"truncated": np.isin(ROW, [4, 11])},
        {"time_outs": np.isin(ROW, [4, 11])},
        {"dones": ENDS},
        {"done": ENDS[:, None] * 1.0},
        {"episode_starts": np.roll(ENDS, 1)},
        {"discounts": 0.99 * ~ENDS},
        {"dones": ENDS, "timeouts": np.isin(ROW, [4, 11]), "masks": np.ones((12, 3)), "discount": 0.99},
    ],
)
def test_each_way_to_mark_a_time_out_gives_the_same_rows(bare, more):
    data = load_dataset(bare | more)
    assert data.transitions.reward.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert (where(data.transitions.terminated), where(data.transitions.truncated)) == ([6], [3, 9])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"truncations": ROW == 2}, "timeouts and truncations mean the same but differ"),
        ({"next_obs": np.zeros((12, 2))}, "next_observations and next_obs mean the same but differ"),
        ({"dones": ENDS | (ROW == 2)}, "in row 2, dones ends an episode, but neither"),
        ({"masks": ROW != 4}, "in row 7, terminals ends an episode, but masks says that it goes on"),
    ],
)
def test_columns_that_disagree_are_refused(columns, more, message):
    with pytest.raises(frl.InputError, match=message):
        load_dataset(columns | more)


def test_the_flag_is_kept_by_the_run(tmp_path, bare, capsys):
    out, path = tmp_path / "run", write(tmp_path / "set.npz", bare)
    words = [
        "train",
        "bc",
        "--dataset",
        str(path),
        "--steps",
        "2",
        "--hidden",
        "2",
        "--out",
        str(out),
        "--no-jit",
    ]
    assert cli.main(words) == 2 and "--ends-at-terminals" in capsys.readouterr().err
    assert cli.main([*words, "--ends-at-terminals"]) == 0
    assert frl.resume(out, steps=4, quiet=True).state.step.tolist() == [4]


def test_a_run_that_was_never_asked_opens_on_the_rows_that_it_had(tmp_path, columns, bare):
    out, path = tmp_path / "run", write(tmp_path / "set.npz", bare)
    train(out, BC, None, dataset=path, ends_at_terminals=True, steps=2)
    stored = json.loads((out / "run.json").read_text())
    del stored["options"]["ends_at_terminals"]
    (out / "run.json").write_text(json.dumps(stored))
    assert frl.load_run(out).state.step.tolist() == [2, 2]
    # The same file with a key that the run did not read.
    write(path, bare | {"next_obs": columns["next_observations"]})
    with pytest.raises(frl.InputError, match="not the one"):
        frl.load_run(out)
    assert frl.load_run(out, dataset=bare).state.step.tolist() == [2, 2]


def test_saved_returns_give_way_to_edited_rows(tmp_path, columns):
    load_dataset(without(columns, "next_observations")).save(tmp_path / "set.npz")
    with np.load(tmp_path / "set.npz") as file:
        saved = dict(file)
    assert load_dataset(saved).episode_returns.tolist() == [10, 18, 38]
    assert load_dataset(saved | {"rewards": np.ones(10)}).episode_returns.tolist() == [4, 3, 3]


@pytest.mark.parametrize("kind", ["mapping", "npz", "h5"])
def test_only_the_entries_that_the_space_names_are_read(tmp_path, columns, kind):
    text = np.array([b"fetch"] * 12, object)
    given = without(columns, "observations", "next_observations")
    for key in ("observations", "next_observations"):
        given |= {f"{key}/place": columns[key], f"{key}/mission": text}
    data = load_dataset(source(tmp_path, kind, given), Dict(place=Box(0, 12, (2,))))
    assert list(data.transitions.obs) == ["place"]
    assert data.transitions.next_obs["place"][:, 1].tolist() == list(range(1, 13))


class Errand(gym.Env):
    action_space = Discrete(3)

    def __init__(self, form):
        self.form = form
        self.observation_space = (Dict if form is dict else Tuple)(self.of(Box(0, 9, (1,)), Text(8)))

    def of(self, image, mission):
        return {"image": image, "mission": mission} if self.form is dict else (image, mission)

    def reset(self, *, seed=None, options=None):
        return self.of(np.float32([0]), "fetch"), {}

    def step(self, action):
        return self.of(np.float32([1]), "fetch"), 1.0, True, False, {}


@pytest.mark.filterwarnings("ignore:.*(set to None|env_spec|eval_env):UserWarning")
@pytest.mark.parametrize(("form", "kept"), [(dict, '["image"]'), (tuple, "[0]")])
def test_the_advice_for_a_minari_set_with_text_works(tmp_path, monkeypatch, form, kept):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, flags = Errand(form), {"terminations": [False, True], "truncations": [False, False]}
    observations = env.of(np.float32([[0], [1], [2]]), ["fetch"] * 3)
    episode = EpisodeBuffer(observations=observations, actions=np.array([0, 2]), rewards=[0.0, 1.0], **flags)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("errand-v0", [episode], **spaces)
    with pytest.raises(frl.InputError, match=r"\(--env\).*--wrappers FilterObservation"):
        load_dataset("errand-v0")
    options = {"dataset": "errand-v0", "wrappers": ["FilterObservation", f"filter_keys={kept}"], "steps": 2}
    assert train(tmp_path / "run", BC, lambda: Errand(form), **options).returns.tolist() == [1, 1]
