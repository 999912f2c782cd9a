"""Which nodes of a trace share memory. A node's root is the one that owns the memory that it is a view of."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx


def example(node: fx.Node) -> Tensor:
    """A tensor without values that has the node's shape, strides and dtype."""
    value: Tensor = node.meta["val"]
    return value


def is_view(node: Any) -> bool:
    made_by = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(made_by.target, "is_view", False)) and isinstance(made_by.args[0], fx.Node)


def root(node: Any) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def lineage(node: Any, known: Container[fx.Node]) -> list[fx.Node]:
    """The root, and each view that leads from it to the node. The list starts after the last known one."""
    nodes = []
    while node not in known:
        nodes.append(node)
        if not is_view(node):
            break
        node = node.args[0]
    return nodes[::-1]


def memory_order(x: Tensor) -> list[int]:
    """The axes, from the slowest in memory to the fastest."""
    axes = list(range(x.ndim))
    return axes if x.is_contiguous() else sorted(axes, key=lambda axis: -x.stride()[axis])


def is_addressable(node: fx.Node) -> bool:
    """Whether an offset and strides find the node's numbers, once its root is stored without gaps."""
    x, owner = example(node), example(root(node))
    step = 1
    for axis in reversed(memory_order(owner)):
        if owner.shape[axis] > 1 and owner.stride(axis) != step:
            return False
        step *= owner.shape[axis]
    return x.dtype == owner.dtype and not x.is_conj() and not x.is_neg()


def is_whole(node: fx.Node) -> bool:
    """Whether the node is all of its root's memory, in order."""
    x = example(node)
    return x.is_contiguous() and x.numel() == example(root(node)).numel() and is_addressable(node)


def is_same(node: fx.Node, owner: fx.Node) -> bool:
    """Whether the node is the contiguous root `owner` under another name."""
    return root(node) is owner and is_whole(node) and example(node).shape == example(owner).shape


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape)))
