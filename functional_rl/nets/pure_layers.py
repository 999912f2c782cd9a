"""Answers the impure calls of an ordinary module: dropout and noise from a key, and batch statistics."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from functional_rl import random
from functional_rl.errors import InputError
from functional_rl.nets.perceptron import drop

# Each dropout, and how many trailing axes share one draw.
_DROPOUTS = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_NOISE = {
    torch.randn: random.normal,
    torch.randn_like: random.normal,
    torch.rand: random.uniform,
    torch.rand_like: random.uniform,
}


class PureLayers(TorchFunctionMode):
    """Active during one forward pass. Draw number i uses `fold_in(key, i)`."""

    def __init__(self, key: Tensor | None, training: bool) -> None:
        super().__init__()
        self._key, self._training, self._draws = key, training, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return self._dropout(func, *args, **kwargs)
        if func in _NOISE:
            return self._noise(func, *args, **kwargs)
        if func is functional.batch_norm:
            return _batch_norm(*args, **kwargs)
        if func is functional.embedding and kwargs.get("max_norm") is not None:
            raise InputError("max_norm makes it overwrite its own weight; normalise the output instead")
        if func is functional.multi_head_attention_forward and self._key is None:
            kwargs = {**kwargs, "training": False}
        return func(*args, **kwargs)

    def _next_key(self, func: Any) -> Tensor:
        if self._key is None:
            raise InputError(f"it calls torch.{func.__name__}, so it needs key=")
        self._draws += 1
        return random.fold_in(self._key, self._draws - 1)

    def _dropout(
        self, func: Any, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        # A part that stays in evaluation mode while the rest trains keeps its dropout off.
        if self._key is None or p == 0 or (self._training and not training):
            return x
        shared = min(_DROPOUTS[func], max(x.ndim - 2, 1) if func is functional.dropout2d else x.ndim - 1)
        return drop(x, self._next_key(func), p, (*x.shape[: x.ndim - shared], *[1] * shared))

    def _noise(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        # An empty tensor works out the shape and dtype, however the call spells them.
        kwargs.pop("generator", None)
        like = (torch.empty_like if func in (torch.randn_like, torch.rand_like) else torch.empty)(
            *args, **kwargs
        )
        return _NOISE[func](self._next_key(func), like.shape).to(like.dtype)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In plain operators, since torch's own writes to its statistics without telling a trace."""
    shape, axes = (-1, *[1] * (x.ndim - 2)), [0, *range(2, x.ndim)]
    if training:
        count = x.numel() // x.shape[1]
        if count < 2:
            raise InputError(f"it trains on more than one value per channel, got shape {list(x.shape)}")
        mean = x.mean(axes)
        variance = (x - mean.view(shape)).square().mean(axes)
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                running.add_(momentum * (new.detach() - running))
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    x = (x - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)
