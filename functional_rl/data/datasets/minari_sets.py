"""Reads a Minari data set that is already on this machine."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.data.datasets.files import Columns, check_room, join, offline_package
from functional_rl.data.datasets.keys import SIGNALS, named_entries
from functional_rl.data.datasets.notes import Notes
from functional_rl.data.datasets.signals import read_signals
from functional_rl.spaces import Observations


def read_minari(source: str, space: Space[object] | None, signals: Sequence[str]) -> tuple[Columns, Notes]:
    """The columns and notes of a Minari id, or folder, with the entries that `space` names."""
    minari = offline_package("minari")
    folder = Path(source).expanduser()
    if not folder.is_dir():
        # Minari's own lookup would create this folder.
        folder = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")) / source
    if not folder.is_dir():
        raise InputError(
            f"there is no such file or folder, and no Minari data set at {folder}. If it is a Minari id, "
            f"fetch it with `pip install 'minari[hdf5,hf]'` and `minari download {shlex.quote(source)}`, "
            "or set MINARI_DATASETS_PATH"
        )
    try:
        found = minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
        space = found.observation_space if space is None else space
        spaces = [*tree.leaves(Observations(space).map(lambda x: x)) * 2, found.action_space]
        check_room(
            found.total_steps * sum(math.prod(x.shape or ()) * np.dtype(x.dtype).itemsize for x in spaces)
        )
        episodes = [_columns_of(episode, space, signals) for episode in found.iterate_episodes()]
        columns = join(episodes)
    except InputError:
        raise
    except (AssertionError, ImportError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Minari cannot read it: {type(error).__name__}: {error}") from error
    ends = np.zeros(len(columns["rewards"]), bool)
    ends[np.cumsum([len(episode["rewards"]) for episode in episodes]) - 1] = True
    # Recording may stop without a flag.
    columns["timeouts"][ends & (columns["terminals"].reshape(-1) == 0)] = True
    metadata = found.storage.metadata
    scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    notes = Notes(found.observation_space, found.action_space, None, None if None in scores else scores)
    return {**columns, "episode_terminals": ends}, notes


def _columns_of(episode: Any, space: Space[object], signals: Sequence[str]) -> Columns:
    observations = named_entries(episode.observations, space)
    infos, steps = episode.infos or {}, len(episode.rewards)
    found = read_signals({**infos, "infos": infos}, signals) if signals else {}
    return {
        # Minari records the info of the reset too.
        SIGNALS: {name: x[1:] if x.shape[:1] == (steps + 1,) else x for name, x in found.items()},
        "observations": tree.map(lambda x: x[:-1], observations),
        "next_observations": tree.map(lambda x: x[1:], observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": episode.terminations,
        "timeouts": episode.truncations,
    }
