import copy

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import functional_rl as frl
from functional_rl.testing import assert_trees_close, assert_trees_equal, sample_batch

SPACE = Box(-1, 1, (2,))
OLD, FRESH = (
    {"w": torch.zeros(3, 3), "count": torch.ones(3).long()},
    {"w": torch.ones(3, 3), "count": torch.zeros(3).long()},
)


def assert_rows(result, old, fresh, reset):
    for member, chosen in enumerate(reset):
        assert_trees_equal(frl.tree.take(result, member), frl.tree.take(fresh if chosen else old, member))


@pytest.mark.parametrize(
    ("members", "reset"),
    [
        ([0, 2], [1, 0, 1]),
        ([-1, 2], [0, 0, 1]),
        (range(2), [1, 1, 0]),
        ([], [0, 0, 0]),
        ([False, True, False], [0, 1, 0]),
        (torch.tensor(1), [0, 1, 0]),
        (torch.tensor([1, 0, 1]), [1, 1, 0]),
        (torch.tensor([True, False, True]), [1, 0, 1]),
    ],
)
def test_indices_and_masks_choose_rows(members, reset):
    before = copy.deepcopy((OLD, FRESH))
    assert_rows(frl.reset_members(OLD, FRESH, members), OLD, FRESH, reset)
    assert_trees_equal((OLD, FRESH), before)


def test_one_compilation_serves_every_choice(frl_compiles):
    reset = frl.jit(frl.reset_members)
    for member in range(3):
        assert_rows(reset(OLD, FRESH, torch.tensor([member])), OLD, FRESH, torch.arange(3) == member)
    assert len(frl_compiles) == 1


@pytest.mark.parametrize(
    ("fresh", "members", "message"),
    [
        (FRESH, [3], "there are 3 members"),
        (FRESH, [0.5], "indices or a boolean mask"),
        (FRESH, [True], r"shape \[3\]"),
        ({**FRESH, "w": torch.ones(3, 1)}, [0], r"w is .*\[3, 3\].*\[3, 1\]"),
        ({**FRESH, "count": torch.ones(3)}, [0], r"count is .*int64.*float32"),
        ({"w": FRESH["w"]}, [0], "count is"),
    ],
)
def test_bad_arguments_are_refused(fresh, members, message):
    with pytest.raises(frl.InputError, match=message):
        frl.reset_members(OLD, fresh, members)


def test_a_reset_member_learns_as_a_new_one_and_the_rest_go_on():
    network = frl.ensemble(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)), 3)
    optimizer, x = frl.optim.per_member(frl.optim.adam()), frl.random.normal(frl.key(0), (5, 2))

    def start(seed):
        variables = network.init(frl.key(seed))
        return variables, optimizer.init(variables.params)

    def step(variables, moments):
        def loss(params):
            output, updated = network.apply_train(variables._replace(params=params), x)
            return output.square().sum(), updated.buffers

        grads, buffers = torch.func.grad(loss, has_aux=True)(variables.params)
        params, moments = optimizer.update(grads, moments, variables.params, 0.1)
        return frl.Variables(params, buffers), moments

    old, fresh = step(*step(*start(0))), start(1)
    assert_rows(step(*frl.reset_members(old, fresh, [1])), step(*old), step(*fresh), [0, 1, 0])


def test_one_critic_is_reset_with_its_target_and_optimizer_and_nothing_else():
    agent = frl.agents.td3(SPACE, SPACE, hidden=(3,), num_critics=3)
    old, fresh = (agent.init(frl.key(seed)) for seed in range(2))
    old = agent.train_step(old, sample_batch(agent, old, SPACE, frl.key(2)))
    result = frl.reset_members(old, fresh, [1], network="critic")
    fields = ("variables", "targets", "optimizers")
    assert_rows(*([getattr(x, f)["critic"] for f in fields] for x in (result, old, fresh)), [0, 1, 0])
    undone = result._replace(
        **{f: getattr(result, f) | {"critic": getattr(old, f)["critic"]} for f in fields}
    )
    assert_trees_equal(undone, old)
    with pytest.raises(frl.InputError, match="critc"):
        frl.reset_members(old, fresh, [1], network="critc")
    with pytest.raises(frl.InputError, match="leading axis"):
        frl.reset_members(old, fresh, [1], network="actor")


def test_a_reset_member_of_a_population_is_a_new_run():
    agent = frl.agents.td3(SPACE, SPACE, hidden=(3,))
    many = frl.population(agent)
    old, keys = many.init(frl.split(frl.key(0)), lr=0.1), frl.split(frl.key(1))
    batch = sample_batch(agent, frl.tree.take(old, 0), SPACE, frl.key(2))
    batches = frl.tree.stack([batch, batch])
    result = frl.reset_members(many.train_step(old, batches), many.init(keys, lr=0.01), [1])
    expected = agent.train_step(agent.init(keys[1], lr=0.01), batch)
    assert_trees_close(frl.tree.take(many.train_step(result, batches), 1), expected, atol=1e-4)
    assert result.step.tolist() == [2, 0]
