import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl import testing


def message(check, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check(*args, **kwargs)
    return str(caught.value)


def variables(**changed):
    return frl.Variables({"w": torch.ones(2, 3), "b": torch.zeros(3), **changed}, {"count": torch.tensor(7)})


def test_close_trees_pass_whatever_their_dict_order():
    testing.assert_trees_close(variables(b=torch.full((3,), 1e-6)), variables())
    testing.assert_trees_equal({"a": np.ones(2), "b": 1.5, "c": "x"}, {"c": "x", "b": 1.5, "a": np.ones(2)})


def test_a_failure_gives_the_path_and_the_worst_error_first():
    wrong = variables(w=torch.tensor([[1.0, 1.25, 1.0], [1.0, 1.0, 3.0]]), b=torch.full((3,), 0.5))
    assert message(testing.assert_trees_close, wrong, variables()).splitlines() == [
        "the trees differ (rtol 0.0001, atol 1e-05):",
        "  params/w: worst error 2 at [1, 2], got 3, expected 1 (2 of 6 differ)",
        "  params/b: worst error 0.5 at [0], got 0.5, expected 0 (3 of 3 differ)",
    ]


def test_a_long_list_of_differences_is_cut_short():
    text = message(testing.assert_trees_equal, list(torch.ones(20)), list(torch.zeros(20)))
    assert text.endswith("and 12 more")


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (torch.ones(2), torch.ones(2, 1), "got float32 [2], expected float32 [2, 1]"),
        (torch.ones(2), torch.ones(2).double(), "got float32 [2], expected float64 [2]"),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, "b: got nothing, expected float32 [1]"),
        ([torch.ones(1)], (torch.ones(1),), "containers"),
        (1.0, torch.tensor(1.0), "got a Python float"),
        (torch.tensor(torch.nan), torch.tensor(torch.nan), "got nan"),
        (torch.tensor(torch.inf), torch.tensor(-torch.inf), "got inf, expected -inf"),
        (torch.tensor(2**60 + 1), torch.tensor(2**60), "worst error 1,"),
        (torch.tensor([True]), torch.tensor([False]), "got True, expected False"),
        (np.float32([1, 2]), np.float32([1, 3]), "at [1], got 2, expected 3"),
    ],
)
def test_nothing_is_broadcast_cast_or_excused(actual, expected, words):
    assert words in message(testing.assert_trees_close, actual, expected)


def test_equal_sees_one_bit():
    one = torch.ones(())
    assert "1.0000001" in message(testing.assert_trees_equal, torch.nextafter(one, 2 * one), one)


def test_same_structure_ignores_values_only():
    testing.assert_same_structure(variables(b=torch.ones(3)), variables())
    assert "params/b" in message(testing.assert_same_structure, variables(b=torch.ones(4)), variables())


@pytest.mark.parametrize("shape", [(2, 3), (None, 3), (2, ...), (..., 3), (2, ..., 3), (...,)])
def test_shapes_that_fit(shape):
    testing.assert_shape({"x": torch.ones(2, 3)}, shape)


@pytest.mark.parametrize("shape", [(), (2,), (3, 2), (2, 3, 1), (3, ...), (2, 3, None, ...)])
def test_shapes_that_do_not_fit(shape):
    assert "x: got [2, 3]" in message(testing.assert_shape, {"x": torch.ones(2, 3)}, shape)


def test_dtype():
    testing.assert_dtype(variables().params, torch.float32)
    assert "buffers/count: got torch.int64" in message(testing.assert_dtype, variables(), torch.float32)


def test_finite():
    testing.assert_finite(variables())
    text = message(testing.assert_finite, variables(b=torch.tensor([0, torch.inf, torch.nan])))
    assert "params/b: inf at [1] (2 of 3 are not finite)" in text


def test_a_result_of_none_does_not_pass():
    assert "at least one tensor" in message(testing.assert_finite, None)


@pytest.mark.parametrize("alias", [lambda x: x, torch.Tensor.detach, lambda x: x.T[1:]])
def test_an_aliased_target_is_caught(alias):
    online = torch.ones(2, 3)
    assert "online and target" in message(
        testing.assert_no_aliasing, {"online": online, "target": alias(online)}
    )


def test_copies_and_disjoint_views_are_not_aliases():
    block = torch.ones(2, 3)
    testing.assert_no_aliasing([block.clone(), *block.unbind(1)])


def test_right_gradients_pass_and_leave_the_arguments_alone():
    params = {"w": torch.linspace(-1, 1, 60).reshape(20, 3), "b": torch.tensor(0.5), "n": torch.tensor(2)}
    before = frl.tree.map(torch.clone, params)
    testing.assert_numerical_gradients(
        lambda p, x: {"y": (x @ p["w"] + p["b"]).tanh() * p["n"]}, params, torch.ones(4, 20) / 9
    )
    testing.assert_trees_equal(params, before)
    assert not params["w"].requires_grad


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda p: (p["w"] * p["w"].detach()).sum(), "w: worst error 3 at [1], got 3, expected 6"),
        (lambda p: p["w"].detach().sum(), "got 0, expected 1"),
        (lambda p: torch.where(p["w"] > 2, (p["w"] - 2).sqrt(), 0).sum(), "got nan"),
    ],
)
def test_wrong_gradients_are_caught(loss, words):
    assert words in message(testing.assert_numerical_gradients, loss, {"w": torch.tensor([1.0, 3.0])})


def test_a_gradient_in_integers_is_refused():
    with pytest.raises(frl.InputError, match="floating-point"):
        testing.assert_numerical_gradients(torch.square, torch.arange(3))
