"""No gradient flows through compiled code. A result that would have had one refuses to be differentiated."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_rl._base.errors import InputError


class _Lost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.lost_to_jit = parameters
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: object, *seeds: Tensor) -> None:
        raise InputError(
            "gradients do not flow through jit, and this function closes over tensors that require them. "
            "Put torch.func.grad inside it, or call it under torch.no_grad() if its result is a constant"
        )


def mark(results: list[Tensor], positions: Sequence[int], parameters: Iterable[Tensor]) -> list[Tensor]:
    """Make a backward pass from the results at `positions` to any of the `parameters` raise."""
    distinct = {id(x): x for x in parameters}.values()
    marked = _Lost.apply([results[i] for i in positions], *distinct)  # type: ignore[no-untyped-call, unused-ignore]
    replaced = dict(zip(positions, marked, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(results)]


def behind(arguments: list[Tensor]) -> list[Tensor]:
    """The parameters whose gradient the arguments have lost already. Refuse any that still have one."""
    pending: list[Any] = [x.grad_fn for x in arguments if x.requires_grad]
    seen, parameters = set(), []
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "lost_to_jit"):
            parameters += node.lost_to_jit
        elif node is None or not node.next_functions:
            raise InputError(
                "gradients do not flow through jit: detach its inputs, or put torch.func.grad inside"
            )
        else:
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return parameters
