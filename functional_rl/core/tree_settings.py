"""Settings whose value is a tree of tensors, such as the weights of a learned loss."""

import json
import zlib

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.tree import Tree


def is_tree(default: object) -> bool:
    """Whether a setting with this default is more than one number."""
    return bool(default.ndim) if isinstance(default, Tensor) else isinstance(default, dict | list | tuple)


def fits(default: Tree, given: Tree, leading: tuple[int, ...] = ()) -> bool:
    """Whether it is a tree of tensors like the default, each with these further `leading` axes."""
    wanted, found = tree.named_leaves(default), tree.named_leaves(given)
    return wanted.keys() == found.keys() and all(
        isinstance(x, Tensor) and x.shape == (*leading, *wanted[name].shape) for name, x in found.items()
    )


def checked_tree(name: str, default: Tree, given: Tree) -> Tree:
    """One member's value in float32, from a tree like the default, or from its `as_text`."""
    if isinstance(given, str) and given.startswith('{"'):
        stored = json.loads(given)
        if stored.keys() == tree.named_leaves(default).keys():
            listed = iter(stored[path] for path in tree.named_leaves(default))
            given = tree.map(lambda _: torch.tensor(next(listed)), default)
    if not fits(default, given):
        shapes = {path: list(x.shape) for path, x in tree.named_leaves(default).items()}
        raise InputError(
            f"{name} must be a tree of tensors with the shapes {shapes!s:.300}, like its default"
        )
    found = tree.named_leaves(given)
    values = (found[path].to(torch.float32, copy=True) for path in tree.named_leaves(default))
    return tree.map(lambda _: next(values), default)


def as_text(value: Tree) -> str:
    """How a run's folder holds it."""
    return json.dumps({path: x.tolist() for path, x in tree.named_leaves(value).items()})


def shown(value: float | str) -> float | int:
    """For a column of the logs, where a tree is known by the checksum of its text."""
    return zlib.crc32(value.encode()) if isinstance(value, str) else value
