"""The edge between Gymnasium spaces and networks: checks, one cast, and one rescaling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from functional_rl import random, tree
from functional_rl.errors import InputError
from functional_rl.tree import Tree

__all__ = ["BoxActions", "DiscreteActions", "Observations", "actions_of"]

# Some environments write "no bound" as the largest float.
_NO_BOUND = 1e30


def is_bytes(space: Space[Any]) -> bool:
    """Whether a space holds raw bytes such as pixels, which networks see divided by 255."""
    return isinstance(space, Box) and space.dtype == np.uint8 and bool((space.high == 255).all())


def torch_dtype(space: Space[Any]) -> torch.dtype:
    """The dtype of the space's own values."""
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


def stored_dtype(space: Any) -> torch.dtype:
    """The dtype in which a part of an observation is collected."""
    # torch cannot index the wider unsigned types.
    if space.dtype.kind == "u" and space.dtype.itemsize > 1:
        return torch.int64
    return torch.float32 if space.dtype.kind == "f" else torch_dtype(space)


def bounds_of(space: Any) -> tuple[Any, Any]:
    """The least and the greatest value of each entry of a space that has no parts."""
    if isinstance(space, Discrete | MultiDiscrete):
        return space.start, space.start + (space.n if isinstance(space, Discrete) else space.nvec) - 1
    return (0, 1) if isinstance(space, MultiBinary) else (space.low, space.high)


def check_shape(name: str, value: Tensor, leading: Sequence[int], trailing: Sequence[int] = ()) -> None:
    """Refuse a tensor whose shape is not exactly `leading + trailing`."""
    if tuple(value.shape) != (*leading, *trailing):
        raise InputError(f"{name} must have shape {[*leading, *trailing]}, got {list(value.shape)}")


class Observations:
    """What networks see of an observation space: the same tree, with float32 leaves.

    A Box or MultiBinary keeps its shape, and bytes are scaled to [0, 1]. A Discrete becomes one-hot, and a
    MultiDiscrete one row with the one-hot of each entry.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self._leaves: list[Any]
        self._leaves, self._structure = optree.tree_flatten(_leaf_spaces(space))
        if not self._leaves:
            raise InputError(f"the observation space {space} is empty")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each encoded leaf, in the order of `frl.tree.leaves`."""
        return list(map(_encoded_shape, self._leaves))

    @property
    def images(self) -> list[bool]:
        """Whether each leaf is an image: bytes with 2 to 4 axes."""
        return [is_bytes(s) and 2 <= len(s.shape) <= 4 for s in self._leaves]

    @property
    def size(self) -> int:
        """The number of features in one encoded observation."""
        return sum(math.prod(shape) for shape in self.shapes)

    def map(self, fn: Callable[..., Any], *observations: Tree) -> Tree:
        """Call `fn(leaf_space, *leaves)` on each part that is no Dict or Tuple."""
        try:
            matched = [self._structure.flatten_up_to(obs) for obs in observations]
        except ValueError as error:
            raise InputError(
                f"the observation does not have the structure of {self.space}: {error}"
            ) from None
        return self._structure.unflatten(map(fn, self._leaves, *matched))

    def check(self, name: str, obs: Tree, leading: Sequence[int]) -> None:
        """Refuse observations that are not `leading` stacked values of the space."""
        self.map(lambda space, leaf: check_shape(name, leaf, leading, space.shape), obs)

    def check_rows(self, name: str, obs: Tree) -> None:
        """Refuse observations that do not lead with exactly one axis, [N]."""
        first, shape = tree.leaves(obs)[0], self._leaves[0].shape
        if first.ndim != len(shape) + 1:
            raise InputError(
                f"{name} must have shape [N{''.join(f', {n}' for n in shape)}], got {list(first.shape)}"
            )
        self.check(name, obs, first.shape[:1])

    def encode(self, obs: Tree) -> Tree:
        """Turn observations into network inputs."""
        return self.map(_encode, obs)


def _leaf_spaces(space: Space[Any]) -> Tree:
    if isinstance(space, Dict):
        return {name: _leaf_spaces(part) for name, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_leaf_spaces(part) for part in space.spaces)
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return space
    raise InputError(
        f"a {type(space).__name__} observation space is not supported, only Box, Discrete, MultiDiscrete, "
        "MultiBinary, and a Dict or Tuple of those. To leave out a part of a Dict, name the others, as in "
        "--wrappers FilterObservation 'filter_keys=[\"image\"]'"
    )


def _encoded_shape(space: Any) -> tuple[int, ...]:
    if isinstance(space, Discrete | MultiDiscrete):
        return (int(space.n if isinstance(space, Discrete) else space.nvec.sum()),)
    return tuple(space.shape)


def _choices(space: MultiDiscrete) -> tuple[Any, Any]:
    """For each feature of the one-hot form, the entry that it is about and the value that turns it on."""
    low, high = (np.ravel(x).astype(np.int64) for x in bounds_of(space))
    values = [np.arange(a, b + 1) for a, b in zip(low, high, strict=True)]
    return np.repeat(np.arange(len(low)), high - low + 1), np.concatenate(values)


def _encode(space: Space[Any], leaf: Tensor) -> Tensor:
    if isinstance(space, Discrete):
        values = torch.arange(int(space.start), int(space.start) + int(space.n), device=leaf.device)
        return (leaf.unsqueeze(-1) == values).float()
    if isinstance(space, MultiDiscrete):
        entries, values = (torch.tensor(x, device=leaf.device) for x in _choices(space))
        return (leaf.flatten(-len(space.shape))[..., entries] == values).float()
    return leaf.float() / 255 if is_bytes(space) else leaf.float()


class BoxActions:
    """Maps a bounded Box to `size` numbers in [-1, 1]. Entries with low = high are left out.

    With `allow_unbounded`, an entry that lacks a bound keeps the environment's units.
    """

    def __init__(self, space: Space[Any], *, allow_unbounded: bool = False) -> None:
        if not isinstance(space, Box) or not torch_dtype(space).is_floating_point:
            raise InputError(
                f"this algorithm needs continuous actions, a Box of floats, but the action space is {space}"
            )
        if not (allow_unbounded or (space.high.astype(float) - space.low < _NO_BOUND).all()):
            raise InputError(f"this algorithm needs finite action bounds, but the action space is {space}")
        self.space, self.shape = space, space.shape
        self._low, self._high = torch.tensor(space.low.ravel()), torch.tensor(space.high.ravel())
        low, high = self._low.double(), self._high.double()
        bounded = high - low < _NO_BOUND
        self._centre = torch.where(bounded, (high + low) / 2, 0.0).float()
        self._half_range = torch.where(bounded, (high - low) / 2, 1.0).float()
        free = high > low
        self.size = int(free.sum())
        if self.size == 0:
            raise InputError(f"the action space {space} leaves nothing to choose")
        self._free, self._source = free.nonzero()[:, 0], (free.cumsum(0) - 1).clamp(min=0)

    def from_env(self, action: Tensor) -> Tensor:
        """[B, *shape] in the environment's units to [B, size] in [-1, 1]."""
        flat = action.reshape(len(action), -1).float()
        unit = (flat - self._centre.to(flat.device)) / self._half_range.to(flat.device)
        return unit if self.size == len(self._centre) else unit[:, self._free.to(flat.device)]

    def to_env(self, unit: Tensor) -> Tensor:
        """[B, size] to [B, *shape] in the space's dtype, clamped inside its bounds."""
        check_shape("the policy's action", unit, unit.shape[:1], (self.size,))
        device = unit.device
        if self.size < len(self._centre):
            unit = unit[:, self._source.to(device)]
        action = (self._centre.to(device) + self._half_range.to(device) * unit).to(self._low.dtype)
        return action.clamp(self._low.to(device), self._high.to(device)).reshape(-1, *self.shape)

    def sample(self, key: Tensor, count: int) -> Tensor:
        """Draw `count` uniform actions in the environment's units."""
        return self.to_env(random.uniform(key, (count, self.size), -1.0, 1.0))


class DiscreteActions:
    """Maps a Discrete space to the indices 0 to `size - 1`."""

    def __init__(self, space: Space[Any]) -> None:
        if not isinstance(space, Discrete):
            raise InputError(f"this algorithm needs a Discrete action space, but the action space is {space}")
        self.space, self.shape, self.size = space, (), int(space.n)
        self._start = int(space.start)

    def from_env(self, action: Tensor) -> Tensor:
        """The environment's actions to indices."""
        return action.long() - self._start

    def to_env(self, index: Tensor) -> Tensor:
        """Indices to the environment's actions."""
        return (index + self._start).to(torch_dtype(self.space))

    def sample(self, key: Tensor, count: int) -> Tensor:
        """Draw `count` uniform actions in the environment's units."""
        return self.to_env(random.integers(key, (count,), 0, self.size))


Actions = BoxActions | DiscreteActions


def actions_of(space: Space[Any]) -> Actions:
    """The mapping for either kind of action space."""
    if not isinstance(space, Box | Discrete):
        raise InputError(f"a {type(space).__name__} action space is not supported; use Box or Discrete")
    return BoxActions(space, allow_unbounded=True) if isinstance(space, Box) else DiscreteActions(space)
