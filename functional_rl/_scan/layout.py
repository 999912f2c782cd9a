"""Splits a tree into its tensors and everything else, which a trace freezes."""

import enum
import types
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl.tree import Tree, named_leaves

# Values that cannot change after they were traced. Functions are watched by `guards`.
STATIC = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Size,
    types.FunctionType,
    types.BuiltinFunctionType,
)
_NAMESPACE = "functional_rl"
# Entered once and for good: the switch is shared between threads, and only this module uses the namespace.
_IN_INSERTION_ORDER = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_IN_INSERTION_ORDER.__enter__()


class Layout(NamedTuple):
    """A tree's structure, and its leaves that are not tensors, by position."""

    spec: optree.PyTreeSpec
    static: tuple[tuple[int, object], ...]

    def fill(self, tensors: Sequence[Tensor]) -> Tree:
        leaves: list[Tree] = list(tensors)
        for position, value in self.static:
            leaves.insert(position, value)
        return self.spec.unflatten(leaves)

    def cache_key(self) -> tuple[object, ...]:
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they trace differently.
        return self.spec, tuple((i, type(v), repr(v) if isinstance(v, float) else v) for i, v in self.static)


def flatten(tree: Tree) -> tuple[list[Tensor], Layout]:
    """List the tensors of a tree, in the order that a function iterating over it would see.

    NumPy arrays become tensors on the device of the others.
    """
    leaves, spec = optree.tree_flatten(tree, namespace=_NAMESPACE)
    tensors, static = [], []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, STATIC):
            static.append((position, leaf))
        elif isinstance(leaf, np.ndarray | np.generic):
            device = next((x.device for x in leaves if isinstance(x, Tensor)), "cpu")
            tensors.append(torch.from_numpy(np.array(leaf)).to(device))
        elif isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise InputError(
                "jit cannot read a tensor's values in Python; return the tensor, not its .item()"
            )
        else:
            raise InputError(
                f"jit takes trees of tensors, numbers, strings and functions, got a {type(leaf).__name__}; "
                "use a NamedTuple or a dict"
            )
    return tensors, Layout(spec, tuple(static))


class ChangedStateError(InputError):
    """A function returned a state of another structure, shape or dtype than it was given."""


def like(state: Tree, result: Tree, rule: str) -> Tree:
    """Return `result` in the dict order of `state`, whose structure, shapes and dtypes it must have."""

    def describe(value: Tree) -> dict[str, object]:
        return {
            name: (x.dtype, list(x.shape)) if isinstance(x, Tensor) else x
            for name, x in named_leaves(value).items()
        }

    before, after = describe(state), describe(result)
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            raise ChangedStateError(
                f"{rule} like the one it was given, but {repr(name) if name else 'it'} went from "
                f"{before.get(name, 'absent')} to {after.get(name, 'absent')}"
            )
    old, new = optree.tree_structure(state), optree.tree_structure(result)
    if not (old <= new and new <= old):
        raise ChangedStateError(f"{rule} like the one it was given, but it went from {old} to {new}")
    return optree.tree_map(lambda _, leaf: leaf, state, result)
