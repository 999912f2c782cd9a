"""`jit`: trace a pure function of trees once per signature, and run it as compiled code."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from functional_rl import _torch
from functional_rl._compiler import buffers, building, guards, program
from functional_rl._compiler.cpu import tape
from functional_rl._layout import Layout, flatten
from functional_rl.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

_WARN_AT_COMPILE = 16
_disabled = contextvars.ContextVar("jit_disabled", default=False)
# Each is called with the function whenever a jit starts to compile one.
compile_listeners: list[Callable[[Callable[..., Any]], None]] = []


def disable_jit() -> contextlib.AbstractContextManager[None]:
    """Run every jitted function eagerly inside the block, for a debugger or `print`."""
    return switch_jit(on=False)


@contextlib.contextmanager
def switch_jit(*, on: bool) -> Iterator[None]:
    token = _disabled.set(not on)
    try:
        yield
    finally:
        _disabled.reset(token)


def jit_is_disabled() -> bool:
    return _disabled.get()


def jit(fn: Callable[P, R], *, donate: bool = False) -> Callable[P, R]:
    """Compile a pure function of trees: with Inductor on the CPU, inside a CUDA graph on a GPU.

    It compiles again when the structure, shapes, dtypes or device of the arguments change, or a
    Python value that was passed in or that `fn` refers to. Pass numbers that vary as tensors.

    Inputs are never changed, unless `donate` is set. Then `fn` must return a tree like its first
    argument, and a result that is passed back in is overwritten by the next. A slice of a result
    shares its memory: clone what you want to keep.
    """
    if not callable(fn):
        raise InputError(f"jit takes a function such as agent.train_step, got a {type(fn).__name__}")
    return _Jitted(fn, donate)


class _Entry(NamedTuple):
    run: tape.Run
    layout: Layout
    guards: list[tuple[guards.Read, Any]]


class _Jitted(Generic[P, R]):
    def __init__(self, fn: Callable[P, R], donate: bool) -> None:
        self.fn = fn
        self._donate = donate
        self._entries: dict[Hashable, _Entry] = {}
        self._compiles = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _disabled.get() or _torch.inside_transform():
            return self.fn(*args, **kwargs)
        tensors, layout = flatten((args, kwargs))
        if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):  # noqa: C419 - faster
            raise InputError(
                "gradients do not flow through jit: detach its inputs, or put torch.func.grad inside"
            )
        signature = (layout.cache_key(), *[(x.shape, x.dtype, x.device) for x in tensors], _ambient())
        entry = self._entries.get(signature)
        if entry is None or not guards.hold(entry.guards):
            # Inference tensors hide in-place writes, and could not serve as buffers for later calls.
            with _outside_inference_mode():
                entry = self._entries[signature] = self._compile(tensors, layout)
        result: R = entry.layout.fill(entry.run([x.contiguous() for x in tensors]))
        return result

    def _compile(self, tensors: list[Tensor], layout: Layout) -> _Entry:
        self._compiles += 1
        if self._compiles == _WARN_AT_COMPILE:
            warnings.warn(
                f"jit has compiled one function {_WARN_AT_COMPILE} times. Every new shape or Python "
                "number compiles again; pass numbers that vary as tensors",
                stacklevel=3,
            )
        for listener in compile_listeners:
            listener(self.fn)
        device = program.device_of(tensors)
        program.get_ready(device)
        args, kwargs = layout.fill(tensors)
        fn: Callable[..., Any] = self.fn
        if self._donate and not args:
            raise InputError("a donating jit takes the state as its first positional argument")
        if kwargs:
            fn, args = (lambda *a: self.fn(*a[:-1], **a[-1])), (*args, kwargs)
        before = guards.snapshot(self.fn, layout.static)
        built = building.build(fn, args, donate=self._donate)
        watched = guards.settled(before, guards.snapshot(self.fn, layout.static))
        run: tape.Run
        if device.type == "cuda":
            examples = [x.contiguous() for x in tensors]
            with torch.cuda.device(device):
                run = buffers.Replayed(built, examples, buffers.record_cuda_graph, donate=self._donate)
        else:
            run = buffers.donating(built) if self._donate else built.run
        return _Entry(run, built.layout, [*watched, *built.guards])


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


def _ambient() -> Hashable:
    """The torch-wide switches that change what a trace or its kernels hold."""
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.backends.cuda.matmul.fp32_precision,
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")),
    )
