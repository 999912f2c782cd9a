"""Edits to a segment's graph for a GPU, before Inductor sees it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from functional_rl._base import torch_internals
from functional_rl._compiler.aliases import example, is_view

aten = torch.ops.aten
Replacement = Callable[..., fx.Proxy]

_HALVES = (torch.float16, torch.bfloat16)
# These only put values in memory, which rounds them. A pass over the result would rewrite a whole replay.
_INDEXED_WRITE = re.compile("index_put|index_copy|index_add|scatter")
# Torch refuses a negative index for these, and Inductor would count it from the end. Each has the positions
# of its axis, if it takes one, and of its index.
_STRICTLY_INDEXED = {
    aten.embedding: (None, 1),
    aten.gather: (1, 2),
    **dict.fromkeys(
        (aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_), (1, 2)
    ),
}

_ROUNDED = "functional_rl::rounded"
torch.library.define(_ROUNDED, "(Tensor x) -> Tensor")
torch.library.impl(_ROUNDED, "default", torch.clone)
torch.library.register_fake(_ROUNDED, torch.empty_like)
rounded = torch.ops.functional_rl.rounded.default


def prepare(module: fx.GraphModule) -> None:
    """Swap operators for equivalents that are faster, or that Inductor does not get wrong."""
    graph = module.graph
    as_proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    for node in list(graph.nodes):
        if replacement := _faster(node) or _safer(node):
            with graph.inserting_before(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), as_proxy)
                new = replacement(*args, **kwargs).node
            new.meta.update(node.meta)
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    keep_rounding(graph)
    module.recompile()


def keep_rounding(graph: fx.Graph) -> None:
    """Round each half-precision result, as torch does. Inductor would round only those that it stores."""
    for node in list(graph.nodes):
        if node.op != "call_function" or _only_moves(node):
            continue
        written = torch_internals.written_nodes(node)
        for result in filter(_is_half, written or [node]):
            users = list(result.users)
            with graph.inserting_before(node.next):
                exact = graph.call_function(rounded, (result,))
                if written:
                    graph.call_function(aten.copy_.default, (result, exact))
            exact.meta.update(result.meta)
            for user in [] if written else users:
                user.replace_input_with(result, exact)


def _only_moves(node: fx.Node) -> bool:
    if node.target is aten.copy_.default:
        # Only a cast rounds. The values that a segment stores have no example, and are never cast.
        into, source = (x.meta.get("val") if isinstance(x, fx.Node) else None for x in node.args[:2])
        return into is None or source is None or into.dtype == source.dtype
    return is_view(node) or node.target is aten.clone.default or bool(_INDEXED_WRITE.search(str(node.target)))


def _is_half(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype in _HALVES


def _safer(node: Any) -> Replacement | None:
    operator = getattr(node.target, "overloadpacket", None)
    if operator in (aten.mul, aten.mul_) and isinstance(node.args[1], int) and node.args[1] == 0:
        # Inductor takes a product with the integer 0 to be 0, which would hide a NaN.
        result = example(node.args[0] if operator is aten.mul_ else node)
        is_inexact = result.is_floating_point() or result.is_complex()
        return (lambda x, _, **out: node.target(x, 0.0, **out)) if is_inexact else None
    if operator not in _STRICTLY_INDEXED:
        return None
    axis, position = _STRICTLY_INDEXED[operator]
    size = (example(node.args[0]).shape or [1])[0 if axis is None else node.args[axis]]

    def checked(*args: object, **kwargs: object) -> Any:
        index = aten.masked_fill.Scalar(args[position], aten.lt.Scalar(args[position], 0), size)
        return node.target(*args[:position], index, *args[position + 1 :], **kwargs)

    return checked


def _faster(node: Any) -> Replacement | None:
    """A product over one term, or with one column, as operators that fuse with their neighbours."""
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return None
    left, right = map(example, node.args[-2:])
    product: Callable[..., fx.Proxy]
    if left.shape[-1] == 1:
        product = aten.mul.Tensor
    elif right.shape[-1] == 1 and left.dtype == torch.float32:
        product = _times_column
    else:
        return None

    def with_its_bias(*operands: fx.Proxy) -> fx.Proxy:
        *bias, a, b = operands
        return aten.add.Tensor(product(a, b), *bias) if bias else product(a, b)

    return with_its_bias


def _times_column(matrix: fx.Proxy, column: fx.Proxy) -> fx.Proxy:
    terms = aten.mul.Tensor(matrix, aten.transpose.int(column, -1, -2))
    total: fx.Proxy = aten.sum.dim_IntList(terms, [-1], True)
    return total
