import pytest
import torch

import functional_rl as frl
from functional_rl import tree


def rows():
    return frl.Variables(
        {"w": torch.arange(6.0).view(3, 2)}, {"n": torch.arange(3), "none": None, "empty": ()}
    )


def test_map_pairs_dict_entries_by_name():
    assert tree.map(lambda a, b: a - b, {"x": 5, "y": 7}, {"y": 1, "x": 2}) == {"x": 3, "y": 6}


def test_leaves_come_in_sorted_order_under_their_paths():
    value = {"b": frl.Variables({"0.weight": 1}, {}), "a": [2, (3, None)]}
    assert tree.leaves(value) == [2, 3, 1]
    assert list(tree.named_leaves(value).items()) == [("a/0", 2), ("a/1/0", 3), ("b/params/0.weight", 1)]


def test_paths_do_not_collide():
    assert len(tree.named_leaves({"a/b": 1, "a": {"b": 2}, "a%2Fb": 3})) == 3


@pytest.mark.parametrize(
    ("index", "expected"),
    [(1, 1), (-1, 2), (slice(1, 3), [1, 2]), ([2, 0], [2, 0]), ((2, 0), [2, 0]), (torch.tensor([1]), [1])],
)
def test_take_indexes_the_leading_axis_only(index, expected):
    taken = tree.take(rows(), index)
    assert taken.buffers["n"].tolist() == expected
    assert torch.equal(taken.params["w"], rows().params["w"][torch.tensor(expected)])


def test_stack_undoes_take():
    stacked = tree.stack([tree.take(rows(), i) for i in range(3)])
    torch.testing.assert_close(tree.named_leaves(stacked), tree.named_leaves(rows()))


def test_put_returns_a_copy():
    original = rows()
    swapped = tree.put(original, (0, 2), tree.take(original, (2, 0)))
    assert swapped.params["w"].tolist() == [[4, 5], [2, 3], [0, 1]]
    assert original.buffers["n"].tolist() == [0, 1, 2]


def test_leading_size_is_the_shared_length():
    assert tree.leading_size(rows(), "rows") == 3


@pytest.mark.parametrize("value", [[torch.zeros(2), torch.zeros(3)], [torch.zeros(())], []])
def test_leading_size_refuses_anything_else(value):
    with pytest.raises(frl.InputError, match="the rows must share one leading axis"):
        tree.leading_size(value, "the rows")


def test_vmap_lets_none_and_empty_trees_through():
    result = tree.vmap(lambda v, nothing: (v.params["w"].sum() + v.buffers["n"], nothing, {}))(rows(), None)
    assert result[0].tolist() == [1, 6, 11] and result[1:] == (None, {})


def test_vmap_takes_an_axis_for_each_argument():
    x = torch.arange(4.0).view(2, 2)
    total, column, shared = tree.vmap(lambda a, b, c: (a + b + c.sum(), b, c), (0, 1, None))(x, x, x)
    assert torch.equal(total, x + x.T + 6)
    assert torch.equal(column, x.T) and torch.equal(shared, x.expand(2, 2, 2))


def test_vmap_hands_unchanged_leaves_straight_back():
    a, b = torch.zeros(2), torch.ones(2)
    result = tree.vmap(lambda pair: {"z": pair["b"], "y": pair["a"]})({"b": b, "a": a})
    assert result["z"] is b and result["y"] is a


def test_gradients_flow_through_vmap():
    gradient = torch.func.grad(lambda x: sum(tree.vmap(lambda row: (row, row * row))(x)).sum())
    assert gradient(torch.tensor([1.0, 2.0])).tolist() == [3, 5]
