"""The random programs pass with no compiler, and catch each kind of broken one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.compiler import programs


def eager(fn, donate):
    return fn


class Swapping(TorchFunctionMode):
    def __init__(self, swaps):
        super().__init__()
        self.swaps = swaps

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.swaps.get(func, func)(*args, **kwargs or {})


def rolled_in_place(x, shift, *axis, roll=torch.roll):
    """As a loop would that reads what it has just written."""
    return torch.cat([roll(x, shift, *axis)[:-1], x[-1:]])


def test_a_seed_always_gives_the_same_program():
    first = programs.draw(3).source
    programs.draw.cache_clear()
    assert programs.draw(3).source == first != programs.draw(4).source


@pytest.mark.parametrize("seed", range(5))
def test_eager_passes(seed):
    programs.check(seed, eager)


@pytest.mark.parametrize(
    "swaps",
    [
        {torch.Tensor.half: lambda x: x, torch.Tensor.bfloat16: lambda x: x},
        {torch.Tensor.roll: rolled_in_place},
        {torch.Tensor.clone: lambda x: x},
    ],
    ids=["no rounding", "one stale row", "no copies"],
)
def test_a_broken_compiler_fails_and_the_program_is_shown(swaps):
    def broken(fn, donate):
        def run(*args):
            with Swapping(swaps):
                return fn(*args)

        return run

    with pytest.raises(AssertionError, match=r"(?s)mode plain.*def step"):
        for seed in range(40):
            programs.check(seed, broken, ["plain"])
