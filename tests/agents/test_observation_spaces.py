"""The default networks on Dict, Tuple, Discrete and image observations."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import agents, random, tree
from functional_rl.nets import default_network, mlp
from functional_rl.nets.convolution import image_encoder
from functional_rl.spaces import Observations
from functional_rl.testing import assert_finite, assert_trees_close

KEY, ROWS = frl.key(0), 5
NAMES = ["sac", "redq", "droq", "tqc", "crossq", "dqn", "bootstrapped_dqn"]
IMAGE = Box(0, 255, (6, 5, 3), np.uint8)
PIXELS = random.integers(KEY, (ROWS, 6, 5, 3), 0, 256).to(torch.uint8)
NUMBERS, INDEX = random.normal(KEY, (ROWS, 5)), torch.tensor([0, 2, 1, 1, 0])


def small(name, space):
    if "dqn" in name:
        return getattr(agents, name)(space, Discrete(2), hidden=(8,), num_critics=2)
    return getattr(agents, name)(space, Box(-1, 1, (2,)), hidden=(8,), num_critics=2, policy_delay=1)


def trained(agent, obs):
    """The first state, and the state after one update on these observations."""
    state, next_obs = agent.init(KEY), tree.map(lambda x: x.flip(0), obs)
    rows = frl.Transition(obs, agent.act(state, obs, KEY), NUMBERS[:, 0], INDEX == 2, next_obs)
    return state, agent.train_step(state, tree.stack([rows]))


@pytest.mark.parametrize("name", NAMES)
def test_nested_observations_equal_their_flat_form_whatever_the_order_of_keys(name):
    space = Dict(
        [("z", Tuple([Box(-9, 9, ()), Discrete(3, start=4)])), ("a", Box(-9, 9, (2, 2), np.float64))]
    )
    obs = {"z": (NUMBERS[:, 4], INDEX + 4), "a": NUMBERS[:, :4].double().view(ROWS, 2, 2)}
    flat_obs = torch.cat([NUMBERS, torch.eye(3)[INDEX]], 1)
    nested, flat = small(name, space), small(name, Box(-9, 9, (8,)))
    _, state = trained(nested, obs)
    assert_trees_close(state, trained(flat, flat_obs)[1])
    assert_close(nested.act(state, dict(reversed(obs.items()))), flat.act(state, flat_obs))


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_a_discrete_observation_is_one_hot(name):
    assert_trees_close(
        trained(small(name, Discrete(3, start=-1)), INDEX - 1),
        trained(small(name, Box(0, 1, (3,))), torch.eye(3)[INDEX]),
    )


@pytest.mark.parametrize("name", NAMES)
def test_every_network_trains_its_own_encoder(name):
    agent = small(name, Dict(camera=IMAGE, joints=Box(-9, 9, (5,))))
    before, after = trained(agent, {"camera": PIXELS, "joints": NUMBERS})
    assert_finite(after)
    for network in after.variables.keys() - {"temperature"}:
        old, new = (tree.named_leaves(state.variables[network].params) for state in (before, after))
        kernels = [path for path in new if path.endswith("encoder0/0.weight")]
        assert len(kernels) == 1 and not torch.equal(old[kernels[0]], new[kernels[0]])


def test_images_are_scaled_and_encoded_and_then_joined_with_the_rest_and_the_action():
    observations = Observations(Tuple([Box(-9, 9, (3,)), IMAGE]))
    network, (encoder, features) = default_network(observations, (8,), 1, 2), image_encoder(IMAGE.shape)
    variables = network.init(KEY)
    own = {name: frl.Variables(params, {}) for name, params in variables.params.items()}
    joined = torch.cat([NUMBERS[:, :3], encoder.apply(own["encoder1"], PIXELS / 255), NUMBERS[:, 3:]], 1)
    assert_close(
        network.apply(variables, observations.encode((NUMBERS[:, :3], PIXELS)), NUMBERS[:, 3:]),
        mlp(features + 5, (8,), 1).apply(own["mlp"], joined),
    )


@pytest.mark.parametrize(
    "space", [Box(0, 1, (6, 5)), Box(0, 1, (6, 5), np.uint8), Box(0, 255, (30,), np.uint8)]
)
def test_floats_flags_and_byte_vectors_are_flattened_and_not_convolved(space):
    params = default_network(Observations(space), (), 2).init(KEY).params
    assert {name: x.shape for name, x in params.items()} == {"0.weight": (30, 2), "0.bias": (2,)}


@pytest.mark.parametrize("name", NAMES)
def test_another_kind_of_space_is_refused_by_name(name):
    with pytest.raises(frl.InputError, match="Text"):
        small(name, Dict(a=Text(3)))
