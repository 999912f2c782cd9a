"""Named arrays in HDF5 files, .npz files and mappings. Nothing here unpickles."""

import importlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

import numpy as np
import optree
import torch
from gymnasium import Space

from functional_rl._base.errors import InputError
from functional_rl._base.memory import check_fits
from functional_rl.data.datasets import keys
from functional_rl.data.datasets.signals import keys_of, read_signals
from functional_rl.tree import Tree

_HDF5 = (".h5", ".hdf5")
# How Minari names the parts of a tuple.
_PART = "_index_{}"

Columns = dict[str, Tree]


def offline_package(name: str) -> ModuleType:
    """Import a package of the `offline` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"this needs {name}, of the offline extra: pip install h5py 'minari[hdf5]' pillow"
        ) from error


def check_room(size: int) -> None:
    """Refuse to read `size` bytes of columns unless they and their converted copies fit."""
    check_fits("loading it", 2 * size, torch.device("cpu"), "use a part of the data set")


def join(episodes: list[Columns]) -> Columns:
    """Put the columns of episodes end to end, once each has been found to be of one length."""
    if not episodes:
        raise InputError("it holds no episodes")
    for index, episode in enumerate(episodes):
        for key, column in episode.items():
            for leaf in optree.tree_leaves(column):
                if len(leaf) != (steps := len(episode["rewards"])):
                    raise InputError(
                        f"{key} has {len(leaf)} rows in episode {index}, but rewards has {steps}"
                    )
    return optree.tree_map(lambda *parts: np.concatenate(parts), *episodes)  # type: ignore[arg-type, return-value]


def read_file(path: Path, space: Space[object] | None, signals: Sequence[str]) -> Columns:
    """The columns of a file in the D4RL or either d3rlpy layout, as `read_mapping` gives them."""
    if path.suffix not in (".npz", *_HDF5):
        raise InputError("the file's name must end in .h5, .hdf5 or .npz")
    try:
        if path.suffix == ".npz":
            with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
                wanted = _wanted(file, space) + [key for name in signals for key in keys_of(name)]
                _check_sizes(file.zip, wanted)  # type: ignore[arg-type]
                return read_mapping(file, space, signals)
        with offline_package("h5py").File(path, "r") as file:
            if "episode_0" in file and "rewards" not in file:
                raise InputError(f"it is the inner file of a Minari data set; pass its folder, {path.parent}")
            return (
                _read_episodes(file, signals)
                if "num_episodes" in file
                else read_mapping(file, space, signals)
            )
    except InputError:
        raise
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the file is cut short, damaged or not what its name says: {error}") from error


def _check_sizes(archive: zipfile.ZipFile, wanted: list[str]) -> None:
    """NumPy allocates what an array's header declares, before it reads any of it."""
    parts = [x for x in archive.infolist() if x.filename.removesuffix(".npy") in wanted]
    check_room(sum(x.file_size for x in parts))
    for part in parts:
        with archive.open(part) as stream:
            is_short = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(stream)
        if not dtype.hasobject and math.prod(shape) * dtype.itemsize > part.file_size:
            raise ValueError(
                f"{part.filename} declares the shape {list(shape)}, but holds {part.file_size:,} bytes"
            )


def read_mapping(source: Mapping[str, Tree], space: Space[object] | None, signals: Sequence[str]) -> Columns:
    """The known columns as trees of arrays, with only those entries of observations that `space` names.

    A name such as `observations/image` is a path in a tree. A column that is one of D4RL's under another
    name gets D4RL's.
    """
    nested: Columns = {}
    for name in _wanted(source, space):
        *parents, last = map(unquote, name.split("/"))
        branch = nested
        for parent in parents:
            branch = branch.setdefault(parent, {})
        try:
            branch[last] = source[name]
        except ValueError as error:
            raise InputError(f"{name} cannot be read as a plain array: {error}") from error
    meanings = keys.meanings(list(source))
    missing = [key for key in keys.REQUIRED if key not in meanings.values()]
    if missing:
        raise InputError(f"the key {missing[0]} is missing; found {sorted(map(str, source))!s:.300}")
    trees = {key: _as_tree(value) for key, value in nested.items()}
    for key, meaning in meanings.items():
        if meaning in keys.OBSERVED:
            trees[key] = keys.named_entries(trees.get(key, {}), space)
    return _renamed(_read(trees), meanings) | {keys.SIGNALS: read_signals(source, signals)}


def _wanted(source: Mapping[str, Tree], space: Space[object] | None) -> list[str]:
    meanings, wanted = keys.meanings(list(source)), []
    for name in source:
        key, *path = str(name).split("/")
        is_left_out = meanings.get(key) in keys.OBSERVED and not keys.is_named(
            list(map(unquote, path)), space
        )
        if key in meanings and not is_left_out:
            wanted.append(name)
    return wanted


def _renamed(columns: Columns, meanings: Mapping[str, str]) -> Columns:
    renamed: Columns = {}
    sources: dict[str, str] = {}
    for key, column in columns.items():
        meaning = meanings[key]
        if meaning == keys.GOES_ON and not _is_one_per_row(column):
            continue  # Such as the masks of actions, or one discount for all.
        name = key if meaning in (keys.ENDS, keys.STARTS, keys.GOES_ON) else meaning
        if name in renamed and not _are_equal(renamed[name], column):
            raise InputError(f"{sources[name]} and {key} mean the same but differ; remove the wrong one")
        renamed[name], sources[name] = column, key
    return renamed


def _is_one_per_row(column: Tree) -> bool:
    return isinstance(column, np.ndarray) and column.ndim > 0 and column.size == len(column) > 1


def _are_equal(one: Tree, other: Tree) -> bool:
    left, right = optree.tree_leaves(one), optree.tree_leaves(other)
    return len(left) == len(right) and all(
        np.array_equal(a.ravel(), b.ravel()) for a, b in zip(left, right, strict=True)
    )


def _as_tree(value: object) -> Tree:
    if isinstance(value, tuple):
        return tuple(map(_as_tree, value))
    if not isinstance(value, Mapping):
        return value
    parts = [_PART.format(index) for index in range(len(value))]
    if set(parts) == set(value):
        return tuple(_as_tree(value[name]) for name in parts)
    # Only the names in an HDF5 group are still escaped.
    return {name if isinstance(value, dict) else unquote(name): _as_tree(x) for name, x in value.items()}


def _read(columns: Columns) -> Columns:
    def is_column(value: object) -> bool:
        return not isinstance(value, dict | tuple)

    def read(path: tuple[object, ...], leaf: object) -> object:
        try:
            return leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
        except (TypeError, ValueError) as error:
            raise InputError(f"{'/'.join(map(str, path))} is not an array: {error}") from error

    check_room(sum(getattr(x, "nbytes", 0) for x in optree.tree_leaves(columns, is_column)))  # type: ignore[arg-type]
    return optree.tree_map_with_path(read, columns, is_leaf=is_column)  # type: ignore[arg-type, return-value]


def _read_episodes(file: Mapping[str, Tree], signals: Sequence[str]) -> Columns:
    """d3rlpy 2 writes `rewards_7` for episode 7, and `observations_7_0` for a part of a tuple."""
    check_room(sum(getattr(column, "nbytes", 0) for column in file.values()))

    def read(name: str) -> Tree:
        if name in file:
            return file[name][()]
        parts: list[Tree] = []
        while (part := f"{name}_{len(parts)}") in file:
            parts.append(file[part][()])
        if not parts:
            raise InputError(f"the key {name} is missing")
        return tuple(parts)

    episodes = []
    for index in range(int(file["num_episodes"][()])):
        episode = {key: read(f"{key}_{index}") for key in ("observations", "actions", "rewards")}
        episode[keys.SIGNALS] = read_signals(file, signals, f"_{index}")
        last = np.arange(len(episode["rewards"]))[::-1] == 0
        episodes.append(
            {**episode, "terminals": last * read(f"terminated_{index}"), "episode_terminals": last}
        )
    return join(episodes)


def write_file(path: Path, columns: Columns) -> None:
    """Write columns to a new file, in the format that its name says."""
    if path.suffix not in (".npz", *_HDF5):
        raise InputError(f"a data set's name must end in .h5, .hdf5 or .npz, got {path}")
    h5py = offline_package("h5py") if path.suffix in _HDF5 else None
    arrays = dict(pair for key, column in columns.items() for pair in _flat(key, column))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        raw = path.open("x+b")
    except OSError as error:
        raise InputError(f"cannot make {path}, and nothing is overwritten: {error.strerror}") from error
    try:
        with raw:
            if h5py is None:
                np.savez(raw, **arrays)
            else:
                with h5py.File(raw, "w") as file:
                    file.update(arrays)
    except BaseException:
        path.unlink()
        raise


def _flat(name: str, value: Tree) -> Iterator[tuple[str, Tree]]:
    if isinstance(value, tuple):
        value = {_PART.format(index): part for index, part in enumerate(value)}
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _flat(f"{name}/{keys.escaped(key)}", part)
    else:
        yield name, np.asarray(value)
