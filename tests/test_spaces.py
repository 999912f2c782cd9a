import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import functional_rl as frl
from functional_rl.spaces import BoxActions, DiscreteActions, Observations, actions_of


def box(low, high, dtype=np.float32):
    return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (3,), np.float64),
        Box(-1, 1, ()),
        Box(-9, 9, (2, 3), np.int16),
        Box(0, 1, (4,), np.uint8),
        Discrete(4, start=-2),
        Dict(a=Discrete(3), b=Tuple([Box(0, 1, (2,)), Dict(c=Discrete(2, start=5))])),
    ],
    ids=str,
)
def test_encoding_matches_gymnasiums_flatten(space):
    space.seed(0)
    samples, observations = [space.sample() for _ in range(5)], Observations(space)
    obs = frl.tree.stack([frl.tree.map(torch.as_tensor, sample) for sample in samples])
    observations.check_rows("obs", obs)
    leaves = frl.tree.leaves(observations.encode(obs))
    assert [tuple(x.shape[1:]) for x in leaves] == observations.shapes
    assert observations.size == spaces.flatdim(space)
    expected = torch.tensor(np.stack([spaces.flatten(space, sample) for sample in samples])).float()
    torch.testing.assert_close(torch.cat([x.reshape(5, -1) for x in leaves], 1), expected)


def test_pixels_are_scaled_to_one():
    pixels = torch.tensor([[0, 51, 255]], dtype=torch.uint8)
    encoded = Observations(Box(0, 255, (3,), np.uint8)).encode(pixels)
    torch.testing.assert_close(encoded, torch.tensor([[0.0, 0.2, 1.0]]))


def test_dict_entries_are_matched_by_name():
    observations = Observations(Dict([("z", Discrete(2)), ("a", Box(0, 9, (1,)))]))
    encoded = observations.encode({"a": torch.tensor([[7.0]]), "z": torch.tensor([1])})
    assert encoded["a"].tolist() == [[7]] and encoded["z"].tolist() == [[0, 1]]


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.OneOf([Discrete(2)]), spaces.Sequence(Discrete(2))])
def test_other_spaces_are_refused_by_name(space):
    for make in (Observations, lambda part: Observations(Dict(a=part)), actions_of):
        with pytest.raises(frl.InputError, match=type(space).__name__):
            make(space)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"a": torch.zeros(3)}, r"\[N, 3\], got \[3\]"),
        ({"a": torch.zeros(2, 4)}, r"\[2, 3\], got \[2, 4\]"),
        ({"b": torch.zeros(2, 3)}, "structure"),
        (torch.zeros(2, 3), "structure"),
    ],
)
def test_a_wrong_observation_is_named(obs, message):
    with pytest.raises(frl.InputError, match=message):
        Observations(Dict(a=Box(-1, 1, (3,)))).check_rows("obs", obs)


def test_box_actions_map_between_bounds_and_units():
    actions = BoxActions(box([0, -3], [1, 5]))
    unit, action = torch.tensor([[-1.0, -1], [0, 0], [1, 0.5]]), torch.tensor([[0, -3], [0.5, 1], [1, 3]])
    assert torch.equal(actions.to_env(unit), action) and torch.equal(actions.from_env(action), unit)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_actions_stay_inside_the_space_after_rounding(dtype):
    generator = np.random.default_rng(0)
    low = generator.uniform(-10, 10, (20, 10))
    space = box(low, low + generator.uniform(0.1, 10, low.shape), dtype)
    unit = torch.tensor([-3.0, -1.0, 1.0, 3.0])[:, None].expand(4, 200)
    assert all(space.contains(action) for action in BoxActions(space).to_env(unit).numpy())


def test_an_entry_without_a_choice_is_left_out():
    actions = BoxActions(box([2, 0, 7, -4], [2, 10, 7, 4]))
    action = actions.to_env(torch.tensor([[1.0, -0.5]]))
    assert action.tolist() == [[2, 10, 7, -2]] and actions.from_env(action).tolist() == [[1, -0.5]]


def test_sampled_actions_cover_the_box():
    drawn = BoxActions(box([0, -3], [1, 5])).sample(frl.key(0), 2000)
    torch.testing.assert_close(
        torch.stack(drawn.aminmax(dim=0)), torch.tensor([[0.0, -3], [1, 5]]), atol=0.03, rtol=0
    )


def test_discrete_actions_honour_their_start():
    actions = actions_of(Discrete(3, start=-1))
    assert actions.to_env(torch.arange(3)).tolist() == [-1, 0, 1]
    assert actions.from_env(torch.tensor([-1, 1])).tolist() == [0, 2]
    assert actions.sample(frl.key(0), 100).unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "space", "message"),
    [
        (BoxActions, Discrete(2), "continuous"),
        (BoxActions, Box(0, 5, (1,), np.int64), "continuous"),
        (BoxActions, box([0, 0], [1, np.inf]), "finite"),
        (BoxActions, box([1], [1]), "nothing to choose"),
        (DiscreteActions, box([0], [1]), "Discrete"),
    ],
)
def test_an_unusable_action_space_is_named(kind, space, message):
    with pytest.raises(frl.InputError, match=message):
        kind(space)
