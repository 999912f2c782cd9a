import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from minari.data_collector import EpisodeBuffer

import functional_rl as frl
from functional_rl._base import memory
from functional_rl.data import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*(set to None|env_spec|eval_env):UserWarning")
SPACES = Dict(count=Tuple([Discrete(9)]), place=Box(-9, 9, (2,), np.float64)), Box(-2, 2, (1,))
NAME = "made/up-v0"


def episode(terminations, truncations, observations=None):
    steps = len(terminations)
    count = np.arange(observations or steps + 1)
    return EpisodeBuffer(
        observations={"count": (count,), "place": np.ones((len(count), 2))},
        actions=np.zeros((steps, 1), np.float32),
        rewards=[1.0] * steps,
        terminations=np.array(terminations, bool),
        truncations=np.array(truncations, bool),
    )


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(*episodes, **metadata):
        made = minari.create_dataset_from_buffers(
            NAME, list(episodes), observation_space=SPACES[0], action_space=SPACES[1]
        )
        made.storage.update_metadata(metadata)
        return tmp_path / NAME

    return create


def test_an_id_or_a_folder_gives_every_step_with_spaces_and_scores(create):
    episodes = episode([0, 0, 1], [0, 0, 0]), episode([0, 0], [0, 0]), episode([0, 0], [0, 1])
    folder = create(*episodes, ref_min_score=-1.0, ref_max_score=7.0)
    for source in (NAME, folder, str(folder / "data")):
        data = load_dataset(source)
        rows = data.transitions
        assert rows.obs["count"][0].tolist() == [0, 1, 2, 0, 1, 0, 1]
        assert rows.next_obs["count"][0].tolist() == [1, 2, 3, 1, 2, 1, 2]
        assert rows.terminated.tolist() == [0, 0, 1, 0, 0, 0, 0]
        assert rows.truncated.tolist() == [0, 0, 0, 0, 1, 0, 1]
        assert (data.observation_space, data.action_space) == SPACES
        assert (data.episode_returns.tolist(), data.reference_scores) == ([3, 2, 2], (-1, 7))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (episode([1, 0], [0, 1]), "terminals has True in row 1, but .*episode goes on"),
        (episode([0, 1], [0, 0], observations=2), "observations has 1 rows in episode 1"),
    ],
)
def test_a_bad_episode_is_named(create, bad, message):
    create(episode([1], [0]), bad)
    with pytest.raises(frl.InputError, match=message):
        load_dataset(NAME)


def test_an_absent_set_is_not_downloaded(create, monkeypatch):
    monkeypatch.delattr(minari.storage.hosting, "download_dataset")
    with pytest.raises(frl.InputError, match=f"minari download {NAME}"):
        load_dataset(NAME)


def test_a_set_that_is_too_large_damaged_or_no_set_is_refused(create, monkeypatch):
    folder = create(episode([1], [0]))
    with monkeypatch.context() as patch, pytest.raises(frl.InputError, match="of memory"):
        patch.setattr(memory, "free_bytes", lambda place: 10)
        load_dataset(NAME)
    file = folder / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:1000])
    for source in (NAME, folder.parent):
        with pytest.raises(frl.InputError, match="Minari cannot read it"):
            load_dataset(source)
