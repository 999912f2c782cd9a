import pytest
import torch
from torch.nn import functional

import functional_rl as frl
from functional_rl import ops

PREDICTION, TARGET = torch.tensor([1.0, 1.5, 0.0, 4.0]), torch.ones(4)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(ops.mse, [0, 0.25, 1, 9]), (ops.half_mse, [0, 0.125, 0.5, 4.5]), (ops.huber, [0, 0.125, 0.5, 2.5])],
)
def test_a_loss_gives_one_value_per_row(loss, expected):
    assert loss(PREDICTION, TARGET).tolist() == expected


@pytest.mark.parametrize("delta", [0.25, 1.0, 2.0])
def test_huber_and_its_gradient_match_torch(delta):
    ours = torch.func.grad_and_value(lambda x: ops.huber(x, TARGET, delta).mean())
    oracle = torch.func.grad_and_value(lambda x: functional.huber_loss(x, TARGET, delta=delta))
    torch.testing.assert_close(ours(PREDICTION), oracle(PREDICTION))


@pytest.mark.parametrize("loss", [ops.mse, ops.half_mse, ops.huber])
def test_a_row_never_meets_a_column(loss):
    with pytest.raises(frl.InputError, match=r"prediction \[2\], target \[2, 1\]"):
        loss(torch.tensor([1.0, 2.0]), torch.tensor([[1.0], [2.0]]))
