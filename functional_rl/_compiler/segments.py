"""Makes a graph of its own from a segment: the operations between two loops."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from functional_rl._compiler import aliases
from functional_rl._compiler.steps import Place

aten = torch.ops.aten


def stored_shape(root: fx.Node) -> tuple[int, ...]:
    """A root is kept in the layout that it was traced with, so that its views stay valid."""
    x = aliases.example(root)
    return tuple(x.shape[axis] for axis in aliases.memory_order(x))


class Segment:
    """The operations, which find the roots from outside in `places`. `finish` gives the graph."""

    def __init__(
        self, operations: list[fx.Node], places: Mapping[fx.Node, Place], device: torch.device
    ) -> None:
        self._graph, self._places, self._device = fx.Graph(), places, device
        self._values: dict[fx.Node, fx.Node] = {}
        self._inputs: dict[Place, fx.Node] = {}
        self._stored: dict[Place, fx.Node] = {}
        for node in operations:
            self._values[node] = self._copy(node)

    def store_root(self, root: fx.Node, place: Place) -> None:
        order = aliases.memory_order(aliases.example(root))
        self._store(self._permuted(self._value(root), order), stored_shape(root), place)

    def store(self, node: fx.Node, place: Place) -> None:
        self._store(self._value(node), tuple(aliases.example(node).shape), place)

    def finish(self, new: list[Place]) -> tuple[fx.Graph, list[Place]]:
        """The graph and the places that it takes. It returns the `new` ones, and overwrites the rest."""
        # Last, when everything has been read.
        for place, value in self._stored.items():
            if place not in new:
                self._graph.call_function(aten.copy_.default, (self._input(place), value))
        self._graph.output([self._stored[place] for place in new])
        return self._graph, list(self._inputs)

    def _store(self, value: fx.Node, shape: tuple[int, ...], place: Place) -> None:
        whole: dict[str, fx.node.Argument] = {"memory_format": torch.contiguous_format}
        value = self._reshaped(value, shape, place.shape)
        self._stored[place] = self._graph.call_function(aten.clone.default, (value,), whole)

    def _value(self, node: fx.Node) -> fx.Node:
        for new in aliases.lineage(node, self._values):
            self._values[new] = self._copy(new) if aliases.is_view(new) else self._load(new)
        return self._values[node]

    def _copy(self, node: Any) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), self._value)
        if kwargs.get("device") is not None and self._device.type != "cpu":
            # A CUDA graph cannot wait for the host to make a tensor.
            kwargs = {**kwargs, "device": self._device}
        copy = self._graph.call_function(node.target, args, kwargs)
        copy.meta.update(node.meta)
        return copy

    def _load(self, root: fx.Node) -> fx.Node:
        place = self._places[root]
        value = self._input(place)
        if root.op != "placeholder":
            order = aliases.memory_order(aliases.example(root))
            value = self._reshaped(value, place.shape, stored_shape(root))
            value = self._permuted(value, [order.index(axis) for axis in range(len(order))])
        value.meta["val"] = aliases.example(root)
        return value

    def _input(self, place: Place) -> fx.Node:
        if place not in self._inputs:
            last = next(reversed(self._inputs.values()), None)
            with self._graph.inserting_after(last) if last else self._graph.inserting_before(None):
                self._inputs[place] = self._graph.placeholder(f"input_{len(self._inputs)}")
        return self._inputs[place]

    def _reshaped(self, value: fx.Node, old: tuple[int, ...], new: tuple[int, ...]) -> fx.Node:
        return value if old == new else self._graph.call_function(aten.reshape.default, (value, list(new)))

    def _permuted(self, value: fx.Node, order: list[int]) -> fx.Node:
        return (
            value
            if order == sorted(order)
            else self._graph.call_function(aten.permute.default, (value, order))
        )
