"""Ways to turn an ensemble's values, [N, ...], into one. Each is called as `(values, key)`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from functional_rl import random
from functional_rl._base.errors import InputError, check_count

Reduction = Callable[[Tensor, Tensor], Tensor]


def minimum(values: Tensor, key: Tensor | None = None) -> Tensor:
    """The lowest value of any member (clipped double Q)."""
    return values.amin(0)


def mean(values: Tensor, key: Tensor | None = None) -> Tensor:
    """The mean over members."""
    return values.mean(0)


def mean_plus_std(k: float | Tensor) -> Reduction:
    """The mean plus `k` standard deviations: optimistic for k > 0, pessimistic for k < 0.

    The deviation divides by N, so with two members k = -1 gives the minimum.
    """

    def reduce(values: Tensor, key: Tensor | None = None) -> Tensor:
        centre = values.mean(0)
        # The floor keeps the gradient finite where the members agree.
        return centre + k * (values - centre).square().mean(0).clamp_min(1e-20).sqrt()

    return reduce


@dataclass(frozen=True)
class RandomSubset:
    """Reduces `size` members drawn without replacement. Phases run only those members."""

    size: int
    reduce: Reduction

    def draw(self, key: Tensor, members: int) -> Tensor:
        if self.size > members:
            raise InputError(f"a subset of {self.size} needs at least {self.size} members, got {members}")
        return random.permutation(key, members)[: self.size]

    def __call__(self, values: Tensor, key: Tensor) -> Tensor:
        return self.reduce(values[self.draw(key, len(values))], random.fold_in(key, 0))


def random_subset(size: int = 2, reduction: Reduction = minimum) -> Reduction:
    """Reduce `size` members drawn without replacement, by default to their minimum (REDQ)."""
    check_count("the subset size", size)
    return RandomSubset(size, reduction)


def truncated_atoms(dropped: int = 2) -> Reduction:
    """Pool quantiles, [N, B, Q], into sorted atoms, [B, M], without the `dropped` x N highest (TQC)."""
    check_count("the number of dropped quantiles", dropped, 0)

    def reduce(values: Tensor, key: Tensor | None = None) -> Tensor:
        if values.ndim != 3 or values.shape[2] <= dropped:
            raise InputError(
                f"dropping {dropped} quantiles needs [N, B, Q] with Q above that, got {list(values.shape)}"
            )
        members, _, quantiles = values.shape
        return values.transpose(0, 1).flatten(1).sort().values[:, : members * (quantiles - dropped)]

    return reduce
