import numpy as np
import pytest
import torch

import functional_rl as frl
from functional_rl._scan.layout import flatten


def test_a_tree_is_rebuilt_in_its_own_order_around_new_tensors():
    tensors, layout = flatten({"z": torch.tensor(1), "text": "a", "a": [2.5, torch.tensor(2), None]})
    assert tensors == [1, 2]
    filled = layout.fill(["first", "second"])
    assert list(filled.items()) == [("z", "first"), ("text", "a"), ("a", [2.5, "second", None])]


def test_values_that_are_equal_but_trace_differently_have_different_keys():
    values = [1, 1.0, True, 0.0, -0.0, "1", None, (), [], {"a": 1, "b": 1}, {"b": 1, "a": 1}]
    assert len({flatten(value)[1].cache_key() for value in values}) == len(values)


def test_nan_has_one_key():
    assert flatten(float("nan"))[1].cache_key() == flatten(float("nan"))[1].cache_key()


def test_numpy_arrays_are_copied_whatever_their_strides():
    array = np.arange(3)
    tensors, _ = flatten([array[::-1], np.float32(2)])
    array[:] = 0
    torch.testing.assert_close(tensors, [torch.tensor([2, 1, 0]), torch.tensor(2.0)])


def test_an_object_that_could_change_unseen_is_refused():
    with pytest.raises(frl.InputError, match="got a Linear"):
        flatten({"net": torch.nn.Linear(1, 1)})
