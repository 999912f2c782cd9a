"""Compares and copies the leaves of trees, and words the differences."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import optree
import torch
from torch import Tensor

from functional_rl import tree
from functional_rl.tree import Tree

__tracebackhide__ = True

_MOST_LINES = 8


def fail_if(problems: Sequence[str], headline: str) -> None:
    """Raise an `AssertionError` that lists the problems under the headline, if there are any."""
    if problems:
        hidden = len(problems) - _MOST_LINES
        lines = [*problems[:_MOST_LINES], *([f"and {hidden} more"] if hidden > 0 else [])]
        raise AssertionError("\n  ".join([f"{headline}:", *lines]))


def name_of(fn: object) -> str:
    return getattr(fn, "__name__", "the function").replace("<lambda>", "the function")


def named(value: Tree) -> dict[str, Tree]:
    """The leaves by path, with NumPy values as tensors."""
    return {
        path or "the value": torch.tensor(x.copy()) if isinstance(x, np.ndarray | np.generic) else x
        for path, x in tree.named_leaves(value).items()
    }


def named_tensors(value: Tree) -> dict[str, Tensor]:
    """The leaves by path, with Python numbers as tensors too. Other leaves are left out."""
    return {
        path: torch.as_tensor(x) for path, x in named(value).items() if isinstance(x, Tensor | int | float)
    }


def map_tensors(fn: Callable[..., Tensor], value: Tree, *rest: Tree) -> Tree:
    """As `tree.map`, but leaves that are not tensors pass through."""
    return tree.map(lambda x, *others: fn(x, *others) if isinstance(x, Tensor) else x, value, *rest)


def copied(value: Tree) -> Tree:
    """A copy that a function may write to without harm to the caller's."""
    value = tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, value)
    return map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), value)


def structure_differences(actual: Tree, expected: Tree) -> list[str]:
    """How two trees differ in paths, containers, shapes or dtypes."""
    got, wanted = ({path: _describe(x) for path, x in named(t).items()} for t in (actual, expected))
    problems = [
        f"{path}: got {got.get(path, 'nothing')}, expected {wanted.get(path, 'nothing')}"
        for path in {**wanted, **got}
        if got.get(path) != wanted.get(path)
    ]
    specs = [optree.tree_structure(t) for t in (actual, expected)]
    if not problems and specs[0] != specs[1]:
        return [f"containers: got {specs[0]}, expected {specs[1]}"]
    return problems


def differences(
    actual: Tree, expected: Tree, rtol: float = 0.0, atol: float = 0.0, *, equal_nan: bool = False
) -> list[str]:
    """How two trees differ, the worst leaf first. Only floating-point leaves get the tolerances."""
    if problems := structure_differences(actual, expected):
        return problems
    wanted = named(expected)
    found = [
        (worst[0], f"{path}: {worst[1]}")
        for path, leaf in named(actual).items()
        if (worst := _worst(leaf, wanted[path], rtol, atol, equal_nan))
    ]
    return [text for _, text in sorted(found, key=lambda item: -item[0])]


def _describe(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    return f"a Python {type(leaf).__name__}"


def _worst(
    got: Tensor, wanted: Tensor, rtol: float, atol: float, equal_nan: bool
) -> tuple[float, str] | None:
    if isinstance(got, float):
        got, wanted = (torch.tensor(x, dtype=torch.float64) for x in (got, wanted))
    if not isinstance(got, Tensor):
        return None if got == wanted else (math.inf, f"got {got!r}, expected {wanted!r}")
    got, wanted = got.detach().cpu(), wanted.detach().cpu()
    if torch.equal(got, wanted):
        return None
    if got.is_floating_point() or got.is_complex():
        wide = torch.promote_types(got.dtype, torch.float64)
        wrong = ~torch.isclose(got.to(wide), wanted.to(wide), rtol, atol, equal_nan)
        error = (got.to(wide) - wanted.to(wide)).abs()
    else:
        wrong, error = got != wanted, (got.long() - wanted.long()).abs().double()
    if not wrong.any():
        return None
    ranked = torch.where(wrong, error.nan_to_num(math.inf, math.inf), -1.0)
    at = tuple(int(i) for i in np.unravel_index(int(ranked.argmax()), got.shape))
    values = [f"{x:.8g}" if isinstance(x, float) else str(x) for x in (got[at].item(), wanted[at].item())]
    text = f"{float(error[at]):.3g}{f' at {list(at)}' if at else ''}, got {values[0]}, expected {values[1]}"
    return float(ranked[at]), f"worst error {text} ({int(wrong.sum())} of {wrong.numel()} differ)"
