"""The private torch APIs for looking under vmap and grad, and for traces inside traces. Each has a test."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from functional_rl._base.errors import InputError
from functional_rl._base.tracer import recording

_functorch: Any = torch._C._functorch


def active_transforms() -> list[str]:
    """The running transforms, outermost first: `Vmap`, `Grad`, `Jvp` or `Functionalize`."""
    return [x.key().name for x in _functorch.get_interpreter_stack() or ()]


def inside_transform() -> bool:
    """Whether vmap, grad, forward-mode AD or a trace is running, so that tensors may stand in for others."""
    return (
        torch._C._are_functorch_transforms_active()
        or recording.current() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or in_forward_mode()
    )


def in_forward_mode() -> bool:
    """Whether a `dual_level` of `torch.autograd.forward_ad` is open."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which switches both kinds of AD off."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def vmap_sizes() -> dict[int, int]:
    """The size of each running vmap by its level, which grows inwards."""
    return {
        x.level(): _functorch.CVmapInterpreterPtr(x).batchSize()
        for x in _functorch.get_interpreter_stack() or ()
        if x.key().name == "Vmap"
    }


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    """Suspend the running transforms inside the block."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def layers(x: Tensor) -> list[Tensor]:
    """The tensor, what its transform wraps, and so on down to a plain one."""
    return [x, *layers(_functorch.get_unwrapped(x))] if _functorch.is_functorch_wrapped_tensor(x) else [x]


def needs_gradient(x: Tensor) -> bool:
    """`requires_grad`, which under vmap is false even for a tensor that a gradient flows through."""
    return any(layer.requires_grad for layer in layers(x))


def is_differentiated(x: Tensor) -> bool:
    """Whether a derivative of either mode may be flowing through it."""
    return needs_gradient(x) or in_forward_mode() or "Jvp" in active_transforms()


def has_one_gradient(x: Tensor) -> bool:
    """Whether at most one `torch.func.grad` differentiates it, so that no second derivative can be taken."""
    *wrappers, plain = layers(x)
    is_forward = in_forward_mode() or "Jvp" in active_transforms()
    return not (plain.requires_grad or is_forward) and sum(layer.requires_grad for layer in wrappers) < 2


def without_gradients_beyond(x: Tensor, outer: int) -> Tensor:
    """The same values, which only the `outer` outermost transforms and autograd still differentiate."""
    level = _functorch.maybe_get_level(x)
    if level <= outer:
        return x
    inner = without_gradients_beyond(_functorch.get_unwrapped(x), outer)
    if _functorch.is_batchedtensor(x):
        inner = _functorch._add_batch_dim(inner, _functorch.maybe_get_bdim(x), level)
    return inner


def unbatch(x: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor with its vmap axes in front, and their levels. Call it outside the transforms."""
    *wrappers, plain = layers(x)
    # Own axes sort after the levels, which count from 1.
    axes = [(1, axis) for axis in range(x.ndim)]
    for wrapper in filter(_functorch.is_batchedtensor, wrappers):
        axes.insert(_functorch.maybe_get_bdim(wrapper), (0, _functorch.maybe_get_level(wrapper)))
    order = sorted(axes)
    levels = [level for is_own, level in order if not is_own]
    return (plain if order == axes else plain.permute([axes.index(axis) for axis in order])), levels


def rebatch(plain: Tensor, levels: list[int]) -> Tensor:
    """The inverse of `unbatch`."""
    for level in levels:
        plain = _functorch._add_batch_dim(plain, 0, level)
    return plain


class Subtrace:
    """The graph of `fn()`, traced apart from the trace that is running. Outside tensors are attributes."""

    def __init__(self, fn: Callable[["Subtrace"], None]) -> None:
        self._tracer = recording.Tracer()
        self.graph = self._tracer.graph
        with outside_transforms(), self._tracer.running():
            fn(self)

    def node(self, x: Tensor) -> fx.Node | None:
        """The node whose value `x` is, or None for a tensor from elsewhere."""
        return self._tracer.own_node(layers(x)[-1])


class _Swapping(TorchFunctionMode):
    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.swap = swap

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        swapped, kwargs = torch.utils._pytree.tree_map_only(Tensor, self.swap, (args, kwargs or {}))
        if func is torch.autograd.grad and not all(map(operator.is_, args[1], swapped[1])):
            raise InputError(
                "in a scan that is itself differentiated, torch.autograd.grad cannot reach a tensor from "
                "outside the body; use torch.func.grad"
            )
        return func(*swapped, **kwargs)


@contextlib.contextmanager
def swapping_tensors(
    swap: Callable[[Tensor], Tensor], entering: Callable[[Tensor], Tensor] | None = None
) -> Iterator[None]:
    """Inside the block, every torch function, vmap and grad gets `swap(x)` for each tensor `x`.

    Modes that are active already come first, so that the tensors they bring in are swapped too. An
    enclosing block is suspended. If given, `entering` takes its place for the arguments of vmap and grad.
    """
    from torch._functorch import eager_transforms, vmap

    thread = threading.get_ident()

    def swapped(x: object) -> object:
        with torch._C.DisableTorchFunction():
            return (entering or swap)(x) if isinstance(x, Tensor) and threading.get_ident() == thread else x

    def entrance(owner: object, name: str) -> contextlib.AbstractContextManager[object]:
        usual = getattr(getattr(owner, name), "usual", getattr(owner, name))

        def wrap(*args: Any, **kwargs: object) -> object:
            given = [type(x)(map(swapped, x)) if type(x) in (tuple, list) else swapped(x) for x in args]
            return usual(*given, **kwargs)

        wrap.usual = usual  # type: ignore[attr-defined]
        return mock.patch.object(owner, name, wrap)

    before = _replace_modes([])
    try:
        _replace_modes([_Swapping(swap), *(mode for mode in before if not isinstance(mode, _Swapping))])
        with entrance(vmap, "_create_batched_inputs"), entrance(eager_transforms, "_wrap_for_grad"):
            yield
    finally:
        _replace_modes(before)


def _replace_modes(modes: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    overrides: Any = torch.overrides
    before = [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for mode in modes:
        overrides._push_mode(mode)
    return before[::-1]
