"""Takes the rankings out of a planner's search, which would turn a rounding error into another plan."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_rl._base import torch_transforms

_RANKING = {"sort", "argsort", "topk", "kthvalue", "median", "argmax", "argmin", "max", "min"}


class FixedRankings(TorchFunctionMode):
    """Inside, a ranking of floats gives the places that it finds among fixed numbers.

    The result then says little of the floats themselves, so `scores` keeps them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        found = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in _RANKING or not args or torch_transforms.inside_transform():
            return found
        scores, places = args[0], found[1] if isinstance(found, tuple) else found
        if not scores.is_floating_point() or places.is_floating_point():
            return found
        # A plan that is ruled out has a huge score, which would hide all the others.
        self.scores.append(scores.asinh())
        order = np.random.RandomState(0).permutation(scores.numel())
        fixed = func(torch.from_numpy(order).view(scores.shape), *args[1:], **(kwargs or {}))
        return type(found)((found[0], fixed[1])) if isinstance(found, tuple) else fixed
