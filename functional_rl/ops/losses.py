"""Regression losses. Each returns one value per row and refuses to broadcast."""

import torch
from torch import Tensor

from functional_rl.errors import InputError


def check_same_shape(**tensors: Tensor) -> None:
    """Refuse unequal shapes, since [B] against [B, 1] would silently become [B, B]."""
    if len({x.shape for x in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
        raise InputError(f"shapes must be equal, got {shapes}")


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    """The squared error of each element."""
    check_same_shape(prediction=prediction, target=target)
    return (prediction - target).square()


def half_mse(prediction: Tensor, target: Tensor) -> Tensor:
    """Half the squared error of each element."""
    return 0.5 * mse(prediction, target)


def huber(prediction: Tensor, target: Tensor, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it (Huber, 1964)."""
    check_same_shape(prediction=prediction, target=target)
    size = (prediction - target).abs()
    return torch.where(size <= delta, 0.5 * size.square(), delta * (size - 0.5 * delta))
