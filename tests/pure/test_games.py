import torch

import functional_rl as frl
from functional_rl.envs.pure.games import _Board

UP, DOWN, LEFT, RIGHT = range(4)


def step(courier, parcel, dog, action, dog_speed=0.0):
    board = _Board(*map(torch.tensor, (courier, parcel, dog)))
    settings = {"dog_speed": torch.tensor(dog_speed)}
    board, picture, reward, caught = frl.pure.courier().step(
        board, torch.tensor(action), frl.key(0), settings
    )
    assert [picture[..., colour].nonzero().tolist() for colour in range(3)] == [[x.tolist()] for x in board]
    return *(x.tolist() for x in board), float(reward), bool(caught)


def test_the_courier_moves_and_stops_at_walls():
    assert [step([3, 3], [0, 0], [7, 7], action)[0] for action in range(4)] == [
        [2, 3],
        [4, 3],
        [3, 2],
        [3, 4],
    ]
    assert step([0, 7], [1, 1], [7, 7], UP)[0] == step([0, 7], [1, 1], [7, 7], RIGHT)[0] == [0, 7]


def test_a_parcel_is_worth_one_and_moves_elsewhere():
    courier, parcel, _, reward, caught = step([3, 3], [4, 3], [7, 7], DOWN)
    assert (reward, caught) == (1, False) and parcel != courier
    assert step([3, 3], [4, 3], [7, 7], LEFT)[1::2] == ([4, 3], 0)


def test_the_dog_closes_the_wider_gap_and_ends_the_episode():
    assert step([3, 3], [0, 0], [2, 7], DOWN, dog_speed=1.0)[2:] == ([2, 6], 0, False)
    assert step([3, 3], [0, 0], [5, 3], DOWN, dog_speed=1.0)[2:] == ([4, 3], 0, True)
