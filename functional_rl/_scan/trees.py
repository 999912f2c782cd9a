"""Loops over trees: in Python, or traced once when `jit` is tracing."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._base import printing
from functional_rl._base import torch_transforms as transforms
from functional_rl._scan import gradients, marks
from functional_rl._scan.layout import flatten, like
from functional_rl.tree import Tree

Body = Callable[[Tree, Tree], tuple[Tree, Tree]]
Fn = TypeVar("Fn", bound=Callable[..., object])

# Not an attribute of the function, which `functools.wraps` would copy to a wrapper that mixes members.
_separable: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def in_python(body: Body, carry: Tree, xs: Tree, length: int) -> tuple[Tree, Tree]:
    """What `scan` means. A trace of it holds every step."""
    ys = []
    for index in range(length):
        carry, y = body(carry, tree.take(xs, index))
        ys.append(y)
    return carry, tree.stack(ys)


def scan(body: Body, carry: Tree, xs: Tree, length: int, rule: str) -> tuple[Tree, Tree]:
    """Loop over at least one row. `rule` opens the error for a traced carry that changes its form."""
    tracing = marks.current()
    # One step fuses with the code around it.
    if tracing is None or length == 1 or not _can_mark():
        return in_python(body, carry, xs, length)
    (firsts, carry_layout), (stacks, xs_layout) = flatten(carry), flatten(xs)
    firsts, stacks = ([x.to(tracing.device) for x in part] for part in (firsts, stacks))
    found: dict[str, Any] = {}

    def step(tensors: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, y = body(carry_layout.fill(tensors), xs_layout.fill(rows))
        news, (ys, found["layout"]) = flatten(like(carry, new, rule))[0], flatten(y)
        found["has_gradient"] = any(map(transforms.needs_gradient, news + ys))
        return news, ys

    inside = tracing._replace(depth=tracing.depth + 1)
    has_gradient = torch.is_grad_enabled() and (
        tracing.differentiates
        or "Grad" in transforms.active_transforms()
        or any(map(transforms.needs_gradient, firsts + stacks))
    )
    earlier_prints = printing.recorded()
    if not has_gradient:
        with marks.marking(inside):
            lasts, ys = marks.scan(step, firsts, stacks, length)
        # A parameter that the body closes over shows only now.
        has_gradient = torch.is_grad_enabled() and found["has_gradient"]
    if has_gradient:
        printing.erase_all_but(earlier_prints)
        try:
            with marks.marking(inside._replace(splits=None, differentiates=True)):
                lasts, ys = gradients.scan(step, firsts, stacks, length)
        except gradients.UnseenUseError:
            warnings.warn(
                f"jit compiles each of a scan's {length} steps, because its body passes a tensor from "
                "outside to an autograd.Function. Pass `x * 1`, or apply the Function before the scan",
                stacklevel=1,
            )
            return in_python(body, carry, xs, length)
    return carry_layout.fill(lasts), found["layout"].fill(ys)


def _can_mark() -> bool:
    """The marks have rules for vmap and for first derivatives in reverse mode."""
    tracing, others = marks.current(), [x for x in transforms.active_transforms() if x != "Vmap"]
    if transforms.in_forward_mode():
        return False
    return not others or (others == ["Grad"] and not (tracing and tracing.differentiates))


def separable(fn: Fn) -> Fn:
    """Vouch that `fn` can be called on any slice of the members that its arguments lead with."""
    _separable.add(fn)
    return fn


def is_separable(fn: Callable[..., object]) -> bool:
    return inspect.isfunction(fn) and fn in _separable


def by_member(fn: Callable[..., Tree], *args: Tree) -> Tree:
    """Call a separable function. Where that pays, `jit` compiles it for one member and runs that for each."""
    tracing = marks.current()
    if tracing is None or tracing.splits is None or transforms.active_transforms():
        return fn(*args)
    tensors, layout = flatten(args)
    sizes = {x.shape[0] if x.ndim else 0 for x in tensors}
    if len(sizes) != 1 or not tracing.splits(sizes.pop()) or any(x.requires_grad for x in tensors):
        return fn(*args)
    found: dict[str, Any] = {}

    def one(rows: list[Tensor]) -> list[Tensor]:
        results, found["layout"] = flatten(fn(*layout.fill(rows)))
        found["has_gradient"] = any(x.requires_grad for x in results)
        return results

    earlier_prints = printing.recorded()
    with marks.marking(tracing._replace(splits=None)):
        results = marks.each_member(one, tensors)
    if found["has_gradient"]:
        printing.erase_all_but(earlier_prints)
        return fn(*args)
    return found["layout"].fill(results)
