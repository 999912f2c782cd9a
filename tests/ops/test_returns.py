import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torchrl.objectives.value import functional as theirs

import functional_rl as frl
from functional_rl import ops, random, tree

GAMMA, LAM = 0.9, 0.8


def steps(length, *others, dtype=torch.float32):
    """reward, value, next_value, terminated, truncated"""
    shape = (length, *others)
    numbers = random.normal(frl.key(length), (3, *shape)).to(dtype)
    return *numbers, *(random.uniform(frl.key(1), (2, *shape)) < 0.15)


def all_three(reward, value, next_value, terminated, truncated, gamma, lam):
    return (
        ops.gae(reward, value, next_value, terminated, truncated, gamma, lam),
        ops.td_lambda(reward, next_value, terminated, truncated, gamma, lam),
        ops.discounted_returns(reward, terminated, truncated, gamma),
    )


def by_loop(reward, value, next_value, terminated, truncated, gamma, lam):
    advantages, blends, returns = (torch.zeros_like(reward) for _ in range(3))
    advantage, blend, total = 0.0, next_value[-1], 0.0
    for t in reversed(range(len(reward))):
        alive, going_on = ~terminated[t], ~(terminated[t] | truncated[t])
        error = reward[t] + gamma * next_value[t] * alive - value[t]
        advantages[t] = advantage = error + gamma * lam * (advantage * going_on.to(reward.dtype))
        ahead = torch.where(going_on, (1 - lam) * next_value[t] + lam * blend, next_value[t])
        blends[t] = blend = reward[t] + gamma * ahead * alive
        returns[t] = total = reward[t] + gamma * (total * going_on.to(reward.dtype))
    return advantages, blends, returns


@pytest.mark.parametrize("shape", [(1,), (1, 1), (2, 3), (5, 5), (64, 2), (65, 2, 3)])
@pytest.mark.parametrize(("gamma", "lam"), [(GAMMA, LAM), (1.0, 1.0), (0.0, LAM), (GAMMA, 0.0)])
def test_returns_equal_a_plain_loop_to_the_precision_of_their_inputs(shape, gamma, lam):
    data = steps(*shape, dtype=torch.float64)
    assert_close(all_three(*data, gamma, lam), by_loop(*data, gamma, lam), rtol=0, atol=1e-12)


def test_one_long_episode_stays_accurate_in_float32():
    data = *steps(2048)[:3], *torch.zeros(2, 2048, dtype=torch.bool)
    exact = by_loop(*(x.double() for x in data[:3]), *data[3:], 0.99, 0.95)
    assert_close(all_three(*data, 0.99, 0.95), exact, rtol=0, atol=1e-4, check_dtype=False)


def torchrl_error(hand_over_flags):
    data = steps(37, 4)
    # TorchRL wants [N, T, 1], and one flag for either kind of ending.
    reward, value, next_value, terminated, truncated = (x.T.unsqueeze(-1) for x in data)
    rest = next_value, reward, terminated | truncated, terminated
    wanted = (
        theirs.generalized_advantage_estimate(GAMMA, LAM, value, *rest)[0],
        theirs.td_lambda_return_estimate(GAMMA, LAM, *rest),
    )
    got = all_three(*data[:3], *hand_over_flags(*data[3:]), GAMMA, LAM)[:2]
    return [float((x - y[..., 0].T).abs().max()) for x, y in zip(got, wanted, strict=True)]


def test_gae_and_td_lambda_match_torchrl(record_property):
    record_property("error", errors := torchrl_error(lambda *flags: flags))
    assert max(errors) < 1e-5


@pytest.mark.parametrize(
    "fault",
    [lambda ended, cut: (ended | cut, cut), lambda ended, cut: (ended, cut & False)],
    ids=["time limit as an ending", "sum runs across a reset"],
)
def test_the_comparison_with_torchrl_catches(fault):
    assert min(torchrl_error(fault)) > 0.1


@pytest.mark.parametrize(("terminated", "truncated", "wanted"), [(0, 1, 10.9), (1, 0, 1.0), (1, 1, 1.0)])
def test_only_a_time_limit_is_bootstrapped(terminated, truncated, wanted):
    reward, next_value = torch.tensor([1.0]), torch.tensor([10.0])
    flags = torch.tensor([terminated]), torch.tensor([truncated])
    for got in (
        ops.gae(reward, torch.zeros(1), next_value, *flags, 0.99, 0.95),
        ops.td_lambda(reward, next_value, *flags, 0.99, 0.95),
        ops.discounted_returns(reward, *flags, 0.99, next_value),
    ):
        assert got.item() == pytest.approx(wanted)


@pytest.mark.parametrize("later", [100.0, torch.nan])
def test_nothing_leaks_from_the_next_episode(later):
    value, truncated = torch.tensor([1.0, 1.0, later]), torch.tensor([False, True, False])
    reward = torch.tensor([0.0, 0.0, later])
    got = all_three(reward, value, value, truncated & False, truncated, 0.9, 1.0)
    assert_close(torch.stack(got)[:, :2], torch.tensor([[-0.19, -0.1], [0.81, 0.9], [0.0, 0.0]]))


@pytest.mark.parametrize("transform", [lambda fn: fn, frl.jit], ids=["vmap", "jit of vmap"])
@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_members_have_their_own_data_and_discounts(transform, axis):
    members = [tree.take(steps(3 * 3, 3), slice(3 * i, 3 * i + 3)) for i in range(3)]
    gammas, lams = torch.tensor([0.5, 0.9, 1.0]), torch.tensor([1.0, 0.3, 0.7])
    if axis is None:
        data, members = members[0], members[:1] * 3
    else:
        data = tree.map(lambda x: x.movedim(0, axis), tree.stack(members))
    got = transform(tree.vmap(all_three, [axis] * 5 + [0, 0]))(*data, gammas, lams)
    assert_close(got, tree.stack([by_loop(*x, g, k) for x, g, k in zip(members, gammas, lams, strict=True)]))


def test_the_graph_does_not_grow_with_time():
    def nodes(length):
        return len(make_fx(all_three)(*steps(length, 2), torch.tensor(GAMMA), torch.tensor(LAM)).graph.nodes)

    assert nodes(8) == nodes(2048)


def test_a_gradient_flows_through_rewards_alone_and_no_input_changes():
    data = [x.clone().requires_grad_(x.is_floating_point()) for x in steps(9, 2)]
    for result in all_three(*data, GAMMA, LAM):
        by_reward, *by_values = torch.autograd.grad(result.sum(), data[:3], allow_unused=True)
        assert by_reward.ge(1).all() and by_values == [None, None]
    assert_close(data, list(steps(9, 2)), rtol=0, atol=0)


@pytest.mark.parametrize("position", range(5))
def test_a_column_is_refused(position):
    data = list(steps(4))
    data[position] = data[position].unsqueeze(1)
    with pytest.raises(frl.InputError, match="shapes must be equal"):
        ops.gae(*data, GAMMA, LAM)
