"""What is switched off in torch while a function is traced."""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def for_tracing() -> Iterator[None]:
    # A GPU's backward pass would otherwise run on another thread, which knows of no trace.
    with (
        torch.autograd.set_multithreading_enabled(False),
        _without_cached_casts(),
        gradients_without_dynamo(),
    ):
        yield


def without_other_modes() -> contextlib.AbstractContextManager[object]:
    if not torch._C._len_torch_dispatch_stack():
        return contextlib.nullcontext()
    return torch.utils._python_dispatch._disable_current_modes()


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast would freeze an earlier cast of a weight into the trace, and keep a traced one afterwards."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def gradients_without_dynamo() -> contextlib.AbstractContextManager[object]:
    """`torch.func.grad` imports Dynamo, for seconds, only to switch off a feature that is off until then."""
    from torch._functorch import eager_transforms

    if "torch._dynamo" in sys.modules:
        return contextlib.nullcontext()
    return mock.patch.object(eager_transforms, "torch", _TorchWithoutDynamo())


class _TorchWithoutDynamo:
    class _Dynamo:
        class compiled_autograd:
            _disable = contextlib.nullcontext

        def __getattr__(self, name: str) -> object:
            return getattr(torch._dynamo, name)

    def __getattr__(self, name: str) -> object:
        return (
            self._Dynamo()
            if name == "_dynamo" and "torch._dynamo" not in sys.modules
            else getattr(torch, name)
        )
