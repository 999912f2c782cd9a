"""The pytest plugin. Every pytest run loads it, so torch is imported inside fixtures only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from functional_rl.testing import Variant


def _skip_without_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch sees none")


# Class scope is per test outside a class, and unlike function scope Hypothesis accepts it.
@pytest.fixture(scope="class", params=["eager", "vmap", "compiled", "cuda_graph"])
def variant(request: pytest.FixtureRequest) -> Variant:
    """Run the test once per way of running a function: call `variant(fn)(*args)`."""
    from functional_rl.testing import Variant

    if request.param == "cuda_graph":
        _skip_without_gpu()
    return Variant(request.param)


@pytest.fixture(scope="class", params=["cpu", "cuda"])
def frl_device(request: pytest.FixtureRequest) -> torch.device:
    """Run the test once on the CPU and once on a GPU."""
    import torch

    if request.param == "cuda":
        _skip_without_gpu()
    return torch.device(request.param)


@pytest.fixture(scope="class")
def frl_key() -> torch.Tensor:
    """`frl.key(0)`, on the CPU."""
    from functional_rl.random import key

    return key(0)


@pytest.fixture
def frl_compiles() -> Iterator[list[Callable[..., Any]]]:
    """A list that gains the function each time `frl.jit` compiles one during the test."""
    from functional_rl.testing import record_compiles

    with record_compiles() as compiled:
        yield compiled


@pytest.fixture
def frl_no_jit() -> Iterator[None]:
    """Run every jitted function eagerly during the test."""
    from functional_rl.transforms.jit import disable_jit

    with disable_jit():
        yield
