"""A module may not write to its parameters through a view, but may write to a copy."""

import pytest
import torch
from torch import nn

import functional_rl as frl


def applied(part):
    class Zeroing(nn.Linear):
        def forward(self, x):
            part(self.weight).zero_()
            return super().forward(x)

    network = frl.from_module(lambda: Zeroing(2, 2))
    return network.apply(network.init(frl.key(0)), torch.ones(1, 2))


@pytest.mark.parametrize("view", [lambda w: w[0], lambda w: w.data[:, 1:], lambda w: w.view(-1)[:2]])
def test_a_write_through_a_view_is_refused(view):
    with pytest.raises(frl.InputError, match="writes to its parameter weight"):
        applied(view)


def test_a_write_to_a_copy_is_not():
    assert torch.equal(applied(lambda w: w[[0]]), applied(lambda w: w[0].clone()))
