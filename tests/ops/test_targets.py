import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import ops


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_only_a_termination_stops_the_bootstrap(dtype):
    terminated, value = torch.tensor([0, 1, 1]).to(dtype), torch.tensor([10.0, 10.0, torch.nan])
    assert_close(ops.td_target(torch.ones(3), terminated, value, 0.99), torch.tensor([10.9, 1.0, 1.0]))


def test_a_target_carries_the_gradient_of_its_value_only_if_asked():
    x, going_on = torch.ones(2, requires_grad=True), torch.zeros(2).bool()
    assert not ops.td_target(x.detach(), going_on, x, 0.5).requires_grad
    for through_values, slope in ((False, 1), (True, 1.5)):
        target = ops.td_target(x, going_on, x, 0.5, through_values=through_values)
        assert torch.autograd.grad(target.sum(), x)[0].tolist() == [slope, slope]


def test_each_row_may_have_its_own_discount():
    target = ops.td_target(
        torch.ones(2), torch.zeros(2).bool(), torch.full((2,), 8.0), torch.tensor([0.5, 0.25])
    )
    assert target.tolist() == [5, 3]


@pytest.mark.parametrize("column", range(4))
def test_a_target_refuses_to_broadcast(column):
    with pytest.raises(frl.InputError, match=r"\[2, 1\]"):
        ops.td_target(*[torch.ones(2, 1) if i == column else torch.ones(2) for i in range(4)])


def test_n_steps_are_folded_with_the_given_gamma():
    later = torch.tensor([[0.0, 0.0], [2.0, 0.0], [2.0, 8.0]])
    reward, discount = ops.fold_steps(torch.ones(3), later, torch.tensor([1, 2, 3]), torch.tensor(0.5))
    assert reward.tolist() == [1, 2, 4] and discount.tolist() == [0.5, 0.25, 0.125]


def test_smoothing_draws_independent_noise_for_every_element():
    noise = ops.smooth_action(torch.zeros(5000, 2), frl.key(0), 0.2, 1.0)
    assert stats.kstest(noise.flatten(), stats.norm(0, 0.2).cdf).pvalue > 1e-3
    assert torch.corrcoef(noise.T)[0, 1].abs() < 0.05


@pytest.mark.parametrize("clip", [0.5, torch.tensor(0.5)])
def test_smoothing_clips_the_noise_and_then_the_action(clip):
    action = torch.tensor([0.0, 0.75, -0.75]).expand(200, 3)
    low, high = ops.smooth_action(action, frl.key(0), 5.0, clip).aminmax(dim=0)
    assert low.tolist() == [-0.5, 0.25, -1] and high.tolist() == [0.5, 1, -0.25]


def test_polyak_moves_by_tau_and_copies_integers():
    target = {"w": torch.zeros(2), "count": torch.tensor(0)}
    online = {"w": torch.ones(2), "count": torch.tensor(7)}
    moved = ops.polyak(target, online, 0.005)
    assert_close(moved, {"w": torch.full((2,), 0.005), "count": torch.tensor(7)})
    assert not any(leaf.any() for leaf in target.values())


@pytest.mark.parametrize("tau", [0.0, 1.0])
def test_polyak_never_shares_storage(tau):
    target, online = [torch.zeros(2), torch.tensor(0)], [torch.ones(2), torch.tensor(7)]
    assert len({x.data_ptr() for x in target + online + ops.polyak(target, online, tau)}) == 6


def test_polyak_refuses_to_broadcast():
    with pytest.raises(frl.InputError, match="shapes must be equal"):
        ops.polyak(torch.zeros(2, 3), torch.zeros(3), 0.5)
