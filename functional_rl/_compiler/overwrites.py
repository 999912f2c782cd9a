"""Keeps Inductor from overwriting memory whose old values a kernel still has to read.

To Inductor a value is a formula, which it evaluates inside whichever kernel uses it. So a write may read the
memory that it is writing. These rules hold for the graph once Inductor has dropped the copies that it takes
to be idle. By then the only writes are the *stores* at its end, which copy new values into inputs.

1. An indexed or sliced write works on a copy. The exception is a chain of `index_put` that leads from an
   input to that same input's store and moves no element on the way, as when rows are added to a replay.
2. The indices and values of such a chain are *buffered*, that is computed into memory of their own, if they
   depend on an input that is overwritten.
3. Every other stored value is buffered before the first store. Inductor's scheduler joins the two steps again
   only if each element is read where it is written, so an optimizer's update is still one pass in place.
4. A result that would share memory with an input or another result is buffered too.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from functional_rl._compiler.aliases import example, is_view, root

aten = torch.ops.aten

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_PARTIAL_WRITE = re.compile("index_put|_scatter")

_BUFFERED = "functional_rl::buffered"
torch.library.define(_BUFFERED, "(Tensor x) -> Tensor")
torch.library.impl(_BUFFERED, "default", torch.clone)
torch.library.register_fake(_BUFFERED, torch.empty_like)
buffered = torch.ops.functional_rl.buffered.default


def make_safe(graph: fx.Graph) -> None:
    """Apply the rules, in place."""
    stores = graph.find_nodes(op="call_function", target=aten.copy_.default)
    chains = {store: _puts_in_place(store) for store in stores}
    in_place = [put for chain in chains.values() for put in chain]
    copy_destinations(graph, set(in_place))
    buffer_operands(graph, in_place, {root(store.args[0]) for store in stores})
    end = min([*stores, graph.output_node()])
    buffer_stored_values([store for store, chain in chains.items() if not chain], end)
    buffer_shared_results(graph, in_place, end)


def copy_destinations(graph: fx.Graph, in_place: set[fx.Node]) -> None:
    """Rule 1. Nothing else can read the copy, so Inductor may write to it as it likes."""
    for node in list(graph.nodes):
        if node.op == "call_function" and _PARTIAL_WRITE.search(str(node.target)) and node not in in_place:
            node.update_arg(0, _copy(aten.clone.default, node.args[0], before=node))


def buffer_operands(graph: fx.Graph, in_place: list[fx.Node], overwritten: set[fx.Node]) -> None:
    """Rule 2."""
    dependent = set(overwritten)
    for node in graph.nodes:
        if not dependent.isdisjoint(node.all_input_nodes):
            dependent.add(node)

    def safe_for(put: fx.Node) -> tuple[fx.node.Argument, ...]:
        return fx.map_arg(put.args[1:], lambda x: _copy(buffered, x, before=put) if x in dependent else x)

    for put in in_place:
        put.args = (put.args[0], *safe_for(put))


def buffer_stored_values(stores: list[fx.Node], end: fx.Node) -> None:
    """Rule 3."""
    for store in stores:
        if store.args[1] is not store.args[0]:
            store.update_arg(1, _copy(buffered, store.args[1], before=end))


def buffer_shared_results(graph: fx.Graph, in_place: list[fx.Node], end: fx.Node) -> None:
    """Rule 4."""
    taken = {*graph.find_nodes(op="placeholder"), *in_place}

    def unshared(node: fx.Node) -> fx.Node:
        is_shared = root(node) in taken
        taken.add(root(node))
        return _copy(buffered, node, before=end) if is_shared else node

    output = graph.output_node()
    output.args = fx.map_arg(output.args, unshared)


def _puts_in_place(store: Any) -> list[fx.Node]:
    """The chain of `index_put` that makes the stored value from the input, or none if it takes more."""
    destination, node = store.args[:2]
    puts, whole = [], example(destination)
    if destination.op != "placeholder" or not whole.is_contiguous():
        return []
    while node is not destination:
        is_link = node.target in _PUTS or is_view(node)
        x = example(node) if is_link else None
        # All of a tensor, in order, has each element where the input has it.
        if not isinstance(x, torch.Tensor) or not x.is_contiguous() or x.numel() != whole.numel():
            return []
        puts += [node] * (node.target in _PUTS)
        node = node.args[0]
    return puts


def _copy(operator: Callable[..., object], node: Any, *, before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        copy: fx.Node = node.graph.call_function(operator, (node,))
    copy.meta["val"] = torch.empty_like(example(node))
    return copy
