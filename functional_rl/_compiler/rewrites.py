"""Edits to a segment's graph before Inductor sees it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from functional_rl._compiler.aliases import example, root
from functional_rl._compiler.cpu import kernels, stand_ins

aten = torch.ops.aten
Replacement = Callable[..., Any]

_LEFT_TO_TORCH = {
    getattr(aten, x) for x in ("mm", "bmm", "addmm", "convolution", "convolution_backward", "sort")
}
# Torch refuses a negative index for these, and Inductor would count it from the end. Each has the positions
# of its axis, if it takes one, and of its index.
_STRICTLY_INDEXED = {
    aten.embedding: (None, 1),
    aten.gather: (1, 2),
    **dict.fromkeys(
        (aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_), (1, 2)
    ),
}


def is_left_to_torch(node: fx.Node, device: torch.device) -> bool:
    """For these common operators, there is no need to compile a graph to learn that it is no tape."""
    return getattr(node.target, "overloadpacket", None) in _LEFT_TO_TORCH and not _faster(node, device)


def speed_up(module: fx.GraphModule, device: torch.device) -> None:
    """Swap operators for equivalents that are faster, or that Inductor does not get wrong."""
    graph = module.graph
    as_proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    for node in list(graph.nodes):
        if replacement := _faster(node, device) or _safer(node, device):
            with graph.inserting_before(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), as_proxy)
                result = replacement(*args, **kwargs)
            # Of several results, each is read by a node of its own.
            for old in list(node.users) if isinstance(result, tuple) else [node]:
                if old is not node and not old.users:
                    graph.erase_node(old)
                    continue
                new = (result if old is node else result[old.args[1]]).node  # type: ignore[index]
                new.meta.update(old.meta)
                old.replace_all_uses_with(new)
                graph.erase_node(old)
            if isinstance(result, tuple):
                graph.erase_node(node)
    module.recompile()


def restore_copies(graph: fx.Graph) -> None:
    """Put back the copies that Inductor drops as idle although they are not.

    It would store an input's new value where the old one was meant, as when a donated state swaps two
    tensors, and return an input or one buffer twice for results such as `x * 1`.
    """
    stores = graph.find_nodes(op="call_function", target=aten.copy_.default)
    output = graph.output_node()
    first_store = min([*stores, output])
    overwritten, taken = {root(x.args[0]) for x in stores}, set(graph.find_nodes(op="placeholder"))

    def copied(node: fx.Node) -> fx.Node:
        with graph.inserting_before(first_store):
            copy = graph.call_function(
                aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
            )
        copy.meta["val"] = example(node).new_empty(example(node).shape)
        return copy

    def unshared(node: fx.Node) -> fx.Node:
        is_shared = root(node) in taken or _scattered_into(node) in overwritten
        taken.add(root(node))
        return copied(node) if is_shared else node

    for store in stores:
        destination, source = store.args
        is_in_place = _scattered_into(source) is root(destination) is not root(source)
        if _scattered_into(source) in overwritten and not is_in_place:
            store.update_arg(1, copied(source))  # type: ignore[arg-type]
    output.args = fx.map_arg(output.args, unshared)


def _scattered_into(node: Any) -> fx.Node:
    """The root whose memory the node has, if Inductor does every scatter in place."""
    node = root(node)
    while node.op == "call_function" and re.search("index_put|scatter", str(node.target)):
        node = root(node.args[0])
    return node  # type: ignore[no-any-return]


def _safer(node: Any, device: torch.device) -> Replacement | None:
    operator = getattr(node.target, "overloadpacket", None)
    if operator in (aten.mul, aten.mul_) and isinstance(node.args[1], int) and node.args[1] == 0:
        # Inductor takes a product with the integer 0 to be 0, which would hide a NaN.
        is_inexact = example(node).is_floating_point() or example(node).is_complex()
        return (lambda x, _, **out: node.target(x, 0.0, **out)) if is_inexact else None
    if operator not in _STRICTLY_INDEXED:
        return None
    axis, position = _STRICTLY_INDEXED[operator]
    size = (example(node.args[0]).shape or [1])[0 if axis is None else node.args[axis]]

    def checked(*args: Any, **kwargs: Any) -> Any:
        index = aten.masked_fill.Scalar(args[position], aten.lt.Scalar(args[position], 0), size)
        if operator is aten.index_select and device.type == "cpu":
            # Otherwise a sampled row's number is worked out again for each of its columns.
            index = kernels.stored(index)
        return node.target(*args[:position], index, *args[position + 1 :], **kwargs)

    return checked


def _faster(node: Any, device: torch.device) -> Replacement | None:
    if node.target is aten.pow.Scalar and device.type == "cpu":
        # Otherwise Adam's bias correction is raised to its power again for every weight.
        return lambda base, exponent: kernels.stored(aten.pow.Scalar(base, exponent))
    if device.type == "cpu" and (replacement := stand_ins.replacement(node)):
        return replacement
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return None
    left, right = map(example, node.args[-2:])
    product: Callable[..., Any]
    if left.shape[-1] == 1:
        product = aten.mul.Tensor
    elif right.shape[-1] == 1 and left.dtype == torch.float32:
        product = _times_column
    elif device.type == "cpu" and kernels.can_multiply(left, right):
        product = kernels.matmul if left.ndim == 3 else _unbatched_matmul
    else:
        return None

    def in_its_dtype(*operands: Tensor) -> Any:
        *bias, a, b = operands
        result = aten.add.Tensor(product(a, b), *bias) if bias else product(a, b)
        return aten.to.dtype(result, left.dtype) if left.dtype == torch.bfloat16 else result

    return in_its_dtype


def _times_column(matrix: Tensor, column: Tensor) -> Any:
    # As a multiply and a sum, a one-column head fuses with the layer before it.
    return aten.sum.dim_IntList(aten.mul.Tensor(matrix, aten.transpose.int(column, -1, -2)), [-1], True)


def _unbatched_matmul(a: Tensor, b: Tensor) -> Any:
    return aten.squeeze.dim(kernels.matmul(aten.unsqueeze.default(a, 0), aten.unsqueeze.default(b, 0)), 0)
