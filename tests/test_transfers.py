import numpy as np
import torch

from functional_rl._base import transfers

ARRAYS = [
    np.array([True, False, True]),
    np.arange(6.0).reshape(2, 3).T,
    np.zeros((0, 2), np.int32),
    np.array(2**40),
]


def test_packed_tensors_keep_their_values_and_share_one_buffer():
    tensors = list(map(torch.from_numpy, ARRAYS))
    packed = transfers.packed_to(tensors, torch.device("cpu"))
    torch.testing.assert_close(packed, tensors, rtol=0, atol=0)
    assert len({x.untyped_storage().data_ptr() for x in packed}) == 1


def test_arrays_arrive_on_another_device_with_their_shapes_and_dtypes():
    moved = transfers.to_device(ARRAYS, torch.device("meta"))
    assert [(x.is_meta, x.shape, x.itemsize) for x in moved] == [(True, x.shape, x.itemsize) for x in ARRAYS]
