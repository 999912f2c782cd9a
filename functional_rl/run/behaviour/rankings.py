"""Takes the rankings out of a planner's search, which would turn a rounding error into another plan."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_rl import tree
from functional_rl._base import torch_transforms

_RANKING = {"sort", "argsort", "topk", "kthvalue", "median", "argmax", "argmin", "max", "min"}
# A search that goes on until its best plan stays the best needs the true rankings to end.
_MOST_FIXED = 200
# A score beyond this rules a plan out, and would hide all the others.
_LARGEST_SCORE = 1e8


class FixedRankings(TorchFunctionMode):
    """Inside, a ranking of floats gives the places that it finds among fixed numbers.

    The result then says little of the floats themselves, so `scores` keeps them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []
        # By the id of their places. Where those are never read, as in `min(0).values`, nothing was chosen.
        self._unread: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        found = func(*args, **(kwargs or {}))
        if self._unread:
            for given in tree.leaves([args, kwargs]):
                if id(given) in self._unread:
                    self._keep(self._unread.pop(id(given))[1])
        is_ranking = getattr(func, "__name__", "") in _RANKING and args
        if not is_ranking or len(self.scores) >= _MOST_FIXED or torch_transforms.inside_transform():
            return found
        scores, places = args[0], found[1] if isinstance(found, tuple) else found
        if not scores.is_floating_point() or places.is_floating_point():
            return found
        order = np.random.RandomState(0).permutation(scores.numel())
        fixed = func(torch.from_numpy(order).view(scores.shape), *args[1:], **(kwargs or {}))
        places = fixed[1] if isinstance(found, tuple) else fixed
        self._unread[id(places)] = places, scores.clone()
        return type(found)((found[0], places)) if isinstance(found, tuple) else places

    def _keep(self, scores: Tensor) -> None:
        self.scores.append(scores.where(scores.abs() < _LARGEST_SCORE, 0).asinh())
