"""Answers those calls of an ordinary module that are impure, or that vmap cannot batch."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from functional_rl import random, tree
from functional_rl._base.errors import InputError
from functional_rl._base.holding import has_outer_gradient, held
from functional_rl._base.torch_transforms import in_custom_function, needs_gradient
from functional_rl._scan import marks
from functional_rl.nets import gradient_hooks, recurrent_layers
from functional_rl.nets.perceptron import drop
from functional_rl.tree import Tree

# Each dropout, and how many trailing axes share one draw.
_DROPOUTS = {functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_NOISE = {
    torch.randn: random.normal,
    torch.randn_like: random.normal,
    torch.rand: random.uniform,
    torch.rand_like: random.uniform,
}
_WRITES = re.compile(r"[a-z]\w*_|__(set|setitem|iadd|isub|imul|itruediv)__")
_VIEWS = re.compile(r"view|t|transpose|permute|narrow|select|diagonal|(un)?squeeze")
_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


class PureLayers(TorchFunctionMode):
    """Active during one forward pass. Draw number i uses `fold_in(key, i)`.

    `weights` are the caller's own tensors, so writes to them are refused. With `noise_only`, dropout is off
    and batch normalisation uses its stored statistics, whatever the module's mode.
    """

    def __init__(
        self,
        key: Tensor | None,
        training: bool,
        weights: dict[str, Tensor],
        has_gradient: bool,
        noise_only: bool,
    ) -> None:
        super().__init__()
        self._backward_mode = gradient_hooks.backward_mode() if has_gradient else None
        self._scans, self._had_gradients = _traced_scans(), torch.is_grad_enabled()
        self._key, self._training, self._draws = key, training, 0
        self._noise_only, self.is_noisy = noise_only, False
        # Holding each tensor keeps its id from being reused.
        self._weights = {id(x): (name, x) for name, x in weights.items()}

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        called = getattr(func, "__name__", "")
        if self._backward_mode:
            gradient_hooks.refuse_lost_hook(func, args)
            if gradient_hooks.backward_mode() != self._backward_mode:
                gradient_hooks.refuse_checkpointing()
            if func == _REQUIRES_GRAD.__get__:
                return needs_gradient(args[0])
        if (func in (Tensor.detach, _DATA.__get__)) and has_outer_gradient(args[0]):
            return held(args[0])
        if func == _DATA.__set__ or (self._had_gradients and not torch.is_grad_enabled()):
            _refuse_hidden_path(args)
        if args and id(args[0]) in self._weights:
            name = self._weights[id(args[0])][0]
            if _WRITES.fullmatch(called):
                raise InputError(f"it writes to its parameter {name}; compute a new tensor from it instead")
            if func in (Tensor.detach, _DATA.__get__):
                alias = args[0].detach()
                self._weights[id(alias)] = name, alias
                return alias
            if _VIEWS.fullmatch(called) or (called == "__getitem__" and _is_plain_index(args[1])):
                view = func(*args, **kwargs)
                self._weights[id(view)] = name, view
                return view
        # vmap refuses `.data`, and a trace would miss an assignment to it.
        if func == _DATA.__get__:
            return args[0].detach()
        if func == _DATA.__set__:
            args[0].detach().copy_(args[1].detach())
            return None
        if func in _DROPOUTS:
            return self._dropout(func, *args, **kwargs)
        if func in _NOISE and kwargs.get("out") is None:
            return self._noise(func, *args, **kwargs)
        if func is functional.batch_norm:
            stored = {"training": False} if self._noise_only and args[1] is not None else {}
            return batch_norm(*args, **kwargs | stored)
        if func in recurrent_layers.CELLS:
            return recurrent_layers.cell(recurrent_layers.CELLS[func], *args, **kwargs)
        # The form for a PackedSequence has a list in that place.
        if func in recurrent_layers.LAYERS and not kwargs and isinstance(args[3], bool):
            dropout = functools.partial(self._dropout, functional.dropout)
            return recurrent_layers.layers(recurrent_layers.LAYERS[func], dropout, *args)
        if func is functional.embedding and kwargs.get("max_norm") is not None:
            raise InputError("max_norm makes it overwrite its own weight; normalise the output instead")
        if func is functional.multi_head_attention_forward:
            with _batchable_attention():
                return self._multi_head(**_MULTI_HEAD.bind(*args, **kwargs).arguments)
        if func is functional.scaled_dot_product_attention:
            with _batchable_attention():
                return self._attention(*args, **kwargs)
        if func is torch.prelu:
            return _prelu(*args, **kwargs)
        # Spectral and weight normalisation use these three, which vmap cannot batch.
        if func is functional.normalize and kwargs.get("out") is not None:
            return kwargs["out"].copy_(func(*args, **{n: x for n, x in kwargs.items() if n != "out"}))
        if func is torch.vdot and not kwargs:
            return torch.dot(args[0].conj(), args[1])
        if called == "_weight_norm":
            return _weight_norm(*args, **kwargs)
        return func(*args, **kwargs)

    def _drops(self, rate: float, training: bool) -> bool:
        # A part that stays in evaluation mode while the rest trains keeps its dropout off.
        is_on = training or not self._training
        return self._key is not None and not self._noise_only and rate > 0 and is_on

    def _next_key(self, func: Callable[..., object]) -> Tensor:
        if self._key is None:
            raise InputError(f"it calls torch.{func.__name__}, so it needs key=")
        if _traced_scans() > self._scans:
            raise InputError(
                f"it calls {func.__name__} inside frl.scan, where jit would repeat one draw at every step. "
                "Draw for all steps before the scan, or scan over the network's apply with a key for each"
            )
        self._draws += 1
        return random.fold_in(self._key, self._draws - 1)

    def _dropout(
        self, func: Any, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not self._drops(p, training):
            return x
        shared = max(0, min(_DROPOUTS[func], x.ndim - (2 if func is functional.dropout2d else 1)))
        dropped = drop(x, self._next_key(func), p, (*x.shape[: x.ndim - shared], *[1] * shared))
        if inplace:
            # vmap cannot write each member's result into an input that all of them share.
            with contextlib.suppress(RuntimeError):
                return x.copy_(dropped)
        return dropped

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        attend = functional.scaled_dot_product_attention
        if not self._drops(dropout_p, True):
            return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)
        # Attending over an identity matrix yields the weights, whatever the masks and the scale.
        identity = torch.eye(value.shape[-2], dtype=value.dtype, device=value.device)
        weights = attend(query, key, identity.expand(*value.shape[:-1], -1), attn_mask, 0.0, *args, **kwargs)
        if kwargs.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return drop(weights, self._next_key(attend), dropout_p) @ value

    def _multi_head(self, **given: Any) -> object:
        """A mode does not see the dropout inside torch's function, so its weights are mixed again here."""
        attend: Any = functional.multi_head_attention_forward
        if not self._drops(given["dropout_p"], given["training"]):
            return attend(**given | {"training": False})
        if given["static_v"] is not None:
            raise InputError("attention with static_v cannot take its dropout from the key; set it to 0")
        per_head = {"training": False, "need_weights": True, "average_attn_weights": False}
        _, weights = attend(**given | per_head)
        weights = drop(weights, self._next_key(attend), given["dropout_p"])
        width, bias = given["embed_dim_to_check"], given["in_proj_bias"]
        weight = given["v_proj_weight" if given["use_separate_proj_weight"] else "in_proj_weight"]
        values = functional.linear(given["value"], weight[-width:], None if bias is None else bias[-width:])
        if given["bias_v"] is not None:
            values = torch.cat([values, given["bias_v"].flatten().expand_as(values[:1])])
        heads = torch.unflatten(values, -1, (given["num_heads"], -1))
        # The slice leaves out the zero value that add_zero_attn appends.
        mixed = torch.einsum("...hts,s...hd->t...hd", weights[..., : len(heads)], heads).flatten(-2)
        output = functional.linear(mixed, given["out_proj_weight"], given["out_proj_bias"])
        if not given["need_weights"]:
            return output, None
        return output, weights.mean(-3) if given["average_attn_weights"] else weights

    def _noise(self, func: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        # An empty tensor works out the shape and dtype, however the call spells them.
        kwargs.pop("generator", None)
        self.is_noisy |= func in (torch.randn, torch.randn_like)
        empty: Callable[..., Tensor] = (
            torch.empty_like if func in (torch.randn_like, torch.rand_like) else torch.empty
        )
        like = empty(*args, **kwargs)
        return _NOISE[func](self._next_key(func), like.shape).to(like.dtype)


def _refuse_hidden_path(args: Tree) -> None:
    tensors = () if in_custom_function() else (x for x in tree.leaves(args) if isinstance(x, Tensor))
    with torch.enable_grad():
        is_hidden = any(map(has_outer_gradient, tensors))
    if is_hidden:
        raise InputError(
            "it computes under torch.no_grad() or assigns to .data, as spectral normalisation does, so a "
            "gradient through the update would lack that part. Use frl.ops.held in their place"
        )


def _is_plain_index(index: object) -> bool:
    """Whether it gives a view. A tensor or a list gives a copy."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(x is None or x is ... or type(x) in (int, slice) for x in parts)


def _traced_scans() -> int:
    tracing = marks.current()
    return tracing.depth if tracing else 0


def _batchable_attention() -> contextlib.AbstractContextManager[object]:
    """Under vmap the CPU's fused kernel loops over members, and CUDA's fail with masks and in backward."""
    return sdpa_kernel(SDPBackend.MATH)


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    """torch's own gets its shapes wrong under vmap when the members share their input."""
    return torch.where(input > 0, input, input * weight.view(-1, *[1] * (input.ndim - 2)))


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    # To torch, dim -1 means one norm over the whole tensor.
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    return v * (g / (v.square().sum(axes, keepdim=True).sqrt() if axes else v.abs()))


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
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
                running.add_(momentum * (held(new) - running))
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    x = (x - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)
