import pytest
import torch
from torch.optim import lr_scheduler

import functional_rl as frl
from functional_rl import schedules


def test_linear_goes_straight_and_stays():
    values = schedules.linear(1.0, 0.2, 4)(torch.arange(7))
    torch.testing.assert_close(values, torch.tensor([1.0, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2]))


def test_cosine_matches_torch_and_stays():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    oracle, expected = lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.5), []
    for _ in range(8):
        expected += oracle.get_last_lr()
        optimizer.step()
        oracle.step()
    values = schedules.cosine(2.0, 0.5, 8)(torch.arange(11))
    torch.testing.assert_close(values, torch.tensor([*expected, 0.5, 0.5, 0.5]))


@pytest.mark.parametrize("schedule", [schedules.linear, schedules.cosine])
def test_each_member_may_have_its_own_numbers(schedule):
    at = frl.jit(torch.vmap(lambda start, steps, count: schedule(start, 0.0, steps)(count)))
    values = at(torch.tensor([1.0, 4.0]), torch.tensor([2.0, 10.0]), torch.tensor([1, 5]))
    torch.testing.assert_close(values, torch.tensor([0.5, 2.0]))


@pytest.mark.parametrize("schedule", [schedules.linear, schedules.cosine])
@pytest.mark.parametrize("steps", [0, -1, float("nan")])
def test_a_schedule_needs_a_length(schedule, steps):
    with pytest.raises(frl.InputError, match="steps above 0"):
        schedule(1.0, 0.0, steps)
