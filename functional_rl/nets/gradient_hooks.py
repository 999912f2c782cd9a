"""Refuses the ways of changing a module's backward pass that would be lost without a word.

A network runs copies of the module on other tensors, so a hook on a parameter never sees a gradient. In an
ensemble, vmap hides from a layer that its tensors have gradients, so its own hooks do not run either.
"""

import itertools
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from functional_rl._base import torch_internals
from functional_rl._base.errors import InputError
from functional_rl._base.torch_transforms import active_transforms, needs_gradient
from functional_rl.tree import Tree

_INSTEAD = "To scale a gradient, write `x * c + (x * (1 - c)).detach()`; to clip it, use frl.optim.clipped"
CHECKPOINTING = (
    "it uses activation checkpointing (torch.utils.checkpoint), which would run the layer again without its "
    "variables. Call the layer directly"
)
_GRAD_FN: Any = Tensor.grad_fn


class Hooks:
    """The gradient hooks of modules that share one forward pass."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._on_parameters = {
            name: kind
            for x in modules
            for name, p in x.named_parameters()
            if (kind := torch_internals.tensor_hook(p))
        }
        self._on_layers = [
            f"{kind} on {name or type(part).__name__}"
            for module in modules
            for name, part in module.named_modules()
            if (kind := torch_internals.backward_hook(part))
        ]

    def check(self, params: dict[str, Tensor], inputs: list[Tree]) -> bool:
        """Refuse those that this pass would lose. Return whether a gradient flows through it."""
        tensors = [x for x in (*params.values(), *inputs) if isinstance(x, Tensor)]
        if not torch.is_grad_enabled() or not any(map(needs_gradient, tensors)):
            return False
        for name, kind in self._on_parameters.items():
            if needs_gradient(params[name]):
                raise InputError(f"the gradient hook that {kind} put on {name} would never run. {_INSTEAD}")
        # Torch's own support for these hooks is a Function that no transform accepts.
        if active_transforms() and (found := self._on_layers or torch_internals.global_backward_hooks()):
            raise InputError(f"the backward hook from {found[0]} cannot run under vmap or grad. {_INSTEAD}")
        return True


def refuse_lost_hook(func: Callable[..., object], args: Sequence[Tensor]) -> None:
    """Look at one call of a torch function in a forward pass."""
    if func is Tensor.register_post_accumulate_grad_hook:
        raise InputError(f"the gradient hook from {func.__name__} would never run. {_INSTEAD}")
    is_hook = func is Tensor.register_hook or func is Tensor.retain_grad or func == _GRAD_FN.__get__
    if is_hook and not args[0].requires_grad and needs_gradient(args[0]):
        name = "grad_fn" if func.__name__ == "__get__" else func.__name__
        raise InputError(
            f"a gradient hook by {name} cannot run in an ensemble, unless sequential=True. {_INSTEAD}"
        )


def backward_mode() -> object:
    """Checkpointing changes this while its layer runs."""
    return torch.is_grad_enabled(), torch_internals.saved_tensor_hooks()


def refuse_checkpointing() -> None:
    """Look at the calls that are running inside the module. Checkpointing a whole network is sound."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if has_checkpointing(
        itertools.takewhile(lambda frame: frame.f_code.co_name != "functional_call", frames)
    ):
        raise InputError(CHECKPOINTING)


def has_checkpointing(frames: Iterable[FrameType]) -> bool:
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame in frames)
