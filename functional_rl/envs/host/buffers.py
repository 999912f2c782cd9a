"""`Buffers`: the memory through which environments and a compiled loop talk. It is set up once."""

import itertools
import math
import mmap
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import tree
from functional_rl.spaces import Observations, stored_dtype, torch_dtype

Array = NDArray[Any]
Leaf = TypeVar("Leaf", Tensor, Array)
_CACHE_LINE = 64


class Fields(NamedTuple, Generic[Leaf]):
    """Each leads with [P, N], and observations are lists of leaves. Environments read `action`.

    `obs` is what they show now, and `started` is true where that opens an episode. Both change only once all
    have finished a step. The rest describes that step: `restarted` is true where it led to a reset, which
    gave `fresh`, and `valid` is false on a filler step. `lost` is true at a time limit whose `next_obs` the
    simulator did not give. `signals`, float32 [P, N, signals], is 0 on a filler step. `infos` is NaN for a
    key that an episode lacked.
    """

    action: Leaf
    obs: list[Leaf]
    started: Leaf
    next_obs: list[Leaf]
    reward: Leaf
    terminated: Leaf
    truncated: Leaf
    valid: Leaf
    lost: Leaf
    signals: Leaf
    fresh: list[Leaf]
    restarted: Leaf
    infos: Leaf
    has_success: Leaf


class Buffers:
    """`tensors` on a device, in one block. On the CPU, forked workers share it."""

    def __init__(
        self,
        shape: tuple[int, int],
        spaces: tuple[Space[object], Space[object]],
        keys: int,
        signals: int,
        device: torch.device,
    ) -> None:
        self._arguments, self.device = (shape, spaces, keys, signals), device

        def blank(dtype: torch.dtype, *own: int) -> Tensor:
            return torch.empty((*shape, *own), dtype=dtype, device="meta")

        obs = [
            blank(stored_dtype(x), *x.shape) for x in tree.leaves(Observations(spaces[0]).map(lambda x: x))
        ]
        flag, action = blank(torch.bool), blank(torch_dtype(spaces[1]), *spaces[1].shape or ())
        reward, infos = blank(torch.float64), blank(torch.float64, keys)
        shown = obs, flag, obs, reward, flag, flag, flag, flag, blank(torch.float32, signals)
        blanks = Fields(action, *shown, obs, flag, infos, flag)
        sizes = [math.ceil(x.nbytes / _CACHE_LINE) * _CACHE_LINE for x in tree.leaves(blanks)]
        starts = iter([0, *itertools.accumulate(sizes)])
        if device.type == "cpu":
            block = torch.frombuffer(mmap.mmap(-1, sum(sizes)), dtype=torch.uint8)
        else:
            block = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.tensors = tree.map(
            lambda x: block[next(starts) :][: x.nbytes].view(x.dtype).view(x.shape), blanks
        )
        # From `obs` to `signals`: what an agent reads.
        self._shown = block[sizes[0] : sum(sizes[: 1 + len(tree.leaves(shown))])]
        self.tensors.valid.fill_(True)

    def flat_arrays(self) -> Fields[Array]:
        """The same memory in NumPy, with one axis for all environments."""
        return Fields._make(tree.map(lambda x: x.flatten(0, 1).numpy(), self.tensors))


class Link:
    """The buffers as `tensors` on an agent's device. Between two devices, a step is one copy each way."""

    def __init__(self, buffers: Buffers, device: torch.device) -> None:
        self._theirs, self.is_direct = buffers, buffers.tensors.action.device == device
        self._own = buffers if self.is_direct else Buffers(*buffers._arguments, device)
        self.tensors = self._own.tensors

    def read(self) -> None:
        if not self.is_direct:
            self._own._shown.copy_(self._theirs._shown)

    def write_action(self) -> None:
        if not self.is_direct:
            self._theirs.tensors.action.copy_(self.tensors.action)
