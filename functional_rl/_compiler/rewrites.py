"""Edits to a traced graph before Inductor sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from functional_rl import _threefry, _torch, tree
from functional_rl._compiler.cpu import kernels

aten = torch.ops.aten


def lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the function closed over into further inputs, and return them.

    Inductor would bake their values into the code; as inputs they are read at every call.
    """
    graph = module.graph
    inputs: dict[str, fx.Node] = {}
    for node in list(graph.find_nodes(op="get_attr")):
        if node.target not in inputs:
            first_operation = next(n for n in graph.nodes if n.op != "placeholder")
            with graph.inserting_before(first_operation):
                inputs[node.target] = graph.placeholder(f"constant_{len(inputs)}")
            inputs[node.target].meta.update(node.meta)
        node.replace_all_uses_with(inputs[node.target])
        graph.erase_node(node)
    constants = [getattr(module, name).detach() for name in inputs]
    for name in inputs:
        delattr(module, name)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    return constants


def drop_unused(module: fx.GraphModule) -> list[int]:
    """Remove dead code and unused inputs. Return the positions of the inputs that stay."""
    module.graph.eliminate_dead_code()
    inputs = list(module.graph.find_nodes(op="placeholder"))
    used = [position for position, node in enumerate(inputs) if node.users]
    for node in inputs:
        if not node.users:
            module.graph.erase_node(node)
    return used


def merge_repeats(module: fx.GraphModule) -> None:
    """Compute equal operations once, unless something writes to what they read or return."""
    # Inputs are written only by donation, after everything has read them.
    inputs = {node.meta["val"].untyped_storage() for node in module.graph.find_nodes(op="placeholder")}
    targets = [x for node in module.graph.nodes for x in _torch.written_nodes(node)]
    written = {x.meta["val"].untyped_storage() for x in targets} - inputs
    first: dict[Any, fx.Node] = {}
    for node in list(module.graph.nodes):
        values = tree.leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        if (
            node.op == "call_function"
            and node.target is not aten.clone.default  # Each output needs its own memory.
            and not node.is_impure()
            and not any(isinstance(x, Tensor) and x.untyped_storage() in written for x in values)
            and (kept := first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node))
            is not node
        ):
            node.replace_all_uses_with(kept)
            module.graph.erase_node(node)


def speed_up(module: fx.GraphModule) -> None:
    """Swap operators for faster equivalents."""
    graph = module.graph
    tracer = fx.proxy.GraphAppendingTracer(graph)
    for node in list(graph.nodes):
        replacement = _replacement(node)
        if replacement is not None:
            with graph.inserting_before(node):
                proxies = [fx.Proxy(x, tracer) if isinstance(x, fx.Node) else x for x in node.args]
                result = replacement(*proxies).node
            result.meta.update(node.meta)
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _replacement(node: fx.Node) -> Callable[..., Any] | None:
    if node.target is _threefry.threefry and node.meta["val"].device.type != "cpu":
        operands: list[Any] = [x.meta["val"] if isinstance(x, fx.Node) else x for x in node.args]
        return _inlined(_torch.trace(lambda k, s: [_threefry.in_tensor_ops(k, s, operands[2])], operands[:2]))
    if node.target is aten.pow.Scalar and node.meta["val"].device.type == "cpu":
        # Otherwise Adam's bias correction is raised to its power again for every weight.
        return lambda base, exponent: kernels.stored(aten.pow.Scalar(base, exponent))
    if node.target is aten.index_select.default and node.meta["val"].device.type == "cpu":
        # Otherwise a sampled row's number is worked out again for each of its columns.
        return lambda x, axis, rows: aten.index_select.default(x, axis, kernels.stored(rows))
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return None
    left, right = (x.meta["val"] for x in node.args[-2:])  # type: ignore[union-attr]
    product: Callable[..., Any]
    if left.shape[-1] == 1:
        product = aten.mul.Tensor
    elif right.shape[-1] == 1 and left.dtype == torch.float32:
        product = _times_column
    elif kernels.can_multiply(left, right):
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


def _inlined(module: fx.GraphModule) -> Callable[..., Any]:
    return lambda key, start, count: module.forward(key, start)[0]
