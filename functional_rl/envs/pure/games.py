"""Courier: a small game that is played from pixels."""

from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from functional_rl import random
from functional_rl.core.settings import Setting
from functional_rl.envs.pure.environment import Constants, Env

_SIDE = 8


class _Board(NamedTuple):
    """Each is a row and a column."""

    courier: Tensor
    parcel: Tensor
    dog: Tensor


def _picture(board: _Board) -> Tensor:
    places, line = torch.stack(list(board)), torch.arange(_SIDE, device=board.dog.device)
    is_there = (line.view(-1, 1, 1) == places[:, 0]) & (line.view(1, -1, 1) == places[:, 1])
    return is_there.to(torch.uint8) * 255


def _elsewhere(key: Tensor, place: Tensor) -> Tensor:
    cell = (place[0] * _SIDE + place[1] + random.integers(key, (), 1, _SIDE**2)) % _SIDE**2
    return torch.stack([cell // _SIDE, cell % _SIDE])


def _reset(key: Tensor, settings: Constants) -> tuple[_Board, Tensor]:
    courier_key, parcel_key = random.split(key)
    courier = random.integers(courier_key, (2,), 0, _SIDE)
    board = _Board(courier, _elsewhere(parcel_key, courier), (courier + _SIDE // 2) % _SIDE)
    return board, _picture(board)


def _step(
    board: _Board, action: Tensor, key: Tensor, settings: Constants
) -> tuple[_Board, Tensor, Tensor, Tensor]:
    dog_key, parcel_key = random.split(key)
    axes = torch.arange(2, device=key.device)
    courier = (board.courier + (axes == action // 2) * (2 * (action % 2) - 1)).clamp(0, _SIDE - 1)
    gap = courier - board.dog
    wider_axis = (gap[1].abs() > gap[0].abs()).long()
    runs = random.uniform(dog_key) < settings["dog_speed"]
    dog = board.dog + runs * (axes == wider_axis) * gap.sign()
    delivers = (courier == board.parcel).all()
    board = _Board(courier, torch.where(delivers, _elsewhere(parcel_key, courier), board.parcel), dog)
    return board, _picture(board), delivers.float(), (courier == dog).all()


def courier() -> Env:
    """`frl/Courier-v0`: fetch parcels on a board of 8 by 8 pixels, until the dog catches you.

    The courier is red, the parcel green and the dog blue. The actions are up, down, left and right. Each
    parcel is worth 1, and the next appears at random. The dog sometimes takes a step towards the courier.
    """
    settings = {"dog_speed": Setting(0.25, high=1.0, help="the chance that the dog moves in a step")}
    return Env(_reset, _step, Box(0, 255, (_SIDE, _SIDE, 3), np.uint8), Discrete(4), 200, settings)
