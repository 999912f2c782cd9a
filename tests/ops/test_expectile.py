import pytest
import torch
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops


@pytest.mark.parametrize("level", [0.7, torch.tensor(0.7)])
def test_a_higher_target_gets_the_level_as_its_weight(level):
    got = ops.expectile(torch.ones(3), torch.tensor([3.0, -1.0, 1.0]), level)
    assert_close(got, torch.tensor([2.8, 1.2, 0.0]))


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9])
def test_the_expectile_of_a_fair_coin_is_the_level(level):
    slope = torch.func.grad(lambda v: ops.expectile(v.expand(2), torch.tensor([0.0, 1.0]), level).sum())
    assert slope(torch.tensor(level)).item() == pytest.approx(0, abs=1e-6)
    assert slope(torch.tensor(level - 0.05)) < 0 < slope(torch.tensor(level + 0.05))


def test_a_column_is_refused():
    with pytest.raises(frl.InputError, match="shapes must be equal"):
        ops.expectile(torch.ones(2), torch.ones(2, 1), 0.7)
