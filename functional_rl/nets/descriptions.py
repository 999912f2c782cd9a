"""All that decides what a module computes, apart from its variables' values. Members must share it."""

import functools
import types

import numpy as np
from torch import Tensor, nn

from functional_rl import tree
from functional_rl._base import torch_internals
from functional_rl.core.state import Variables
from functional_rl.tree import Tree

# How far to look into objects and functions that hold others.
_DEPTH = 4


def description(module: nn.Module, variables: Variables) -> dict[str, object]:
    """Shapes, layer types, attributes and hooks, by name, as values that can be compared and shown."""
    found: dict[str, object] = {
        name: (x.dtype, list(x.shape)) for name, x in tree.named_leaves(variables).items()
    }
    registered = {id(x) for x in (*module.modules(), *module.parameters(), *module.buffers())}

    def describe(value: object, depth: int) -> object:
        if isinstance(value, int | float | str | bytes):
            return value
        if id(value) in registered or getattr(value, "grad_fn", None) is not None:
            return None
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return value.tolist()
        parts = [getattr(value, "__qualname__", None), *(each(_held(value), depth - 1) if depth else ())]
        return [x for x in parts if x is not None] or None

    def each(value: Tree, depth: int) -> list[object]:
        return [x for leaf in tree.leaves(value) if (x := describe(leaf, depth)) is not None]

    for path, part in module.named_modules():
        found[f"the type of {path or 'the module'}"] = type(part).__name__
        # Hooks recompute `weight` from `weight_orig` or `weight_v` before every pass.
        own = {
            n: x
            for n, x in _attributes(part).items()
            if not (hasattr(part, f"{n}_orig") or hasattr(part, f"{n}_v"))
        }
        for name, value in {**own, "forward hooks": torch_internals.forward_hooks(part)}.items():
            found[f"{path}.{name}".lstrip(".")] = ", ".join(map(repr, each(value, _DEPTH))) or None
    return found


def _attributes(module: nn.Module) -> dict[str, object]:
    return {name: x for name, x in vars(module).items() if name not in torch_internals.MODULE_INTERNALS}


def _held(value: object) -> object:
    if isinstance(value, nn.Module):
        return type(value), list(value.parameters()), _attributes(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__self__
    if isinstance(value, types.FunctionType):
        code = value.__code__
        bound = value.__closure__, value.__defaults__, value.__kwdefaults__
        return *bound, code.co_consts, code.co_names, code.co_code
    if isinstance(value, types.CellType):
        return None if value == types.CellType() else value.cell_contents
    is_shared = isinstance(value, type | types.ModuleType)
    return None if is_shared else list(getattr(value, "__dict__", {}).values())
