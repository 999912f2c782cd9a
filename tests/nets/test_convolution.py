import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_rl as frl
from functional_rl import random, tree
from functional_rl.nets.convolution import image_encoder

KEY = frl.key(0)
NATURE, SMALL = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], [(16, 3, 2, 1), (32, 3, 2, 1)]


def with_torch(params, layers, x):
    for index, (outputs, *geometry) in enumerate(layers):
        layer = nn.Conv2d(x.shape[1], outputs, *geometry, device="meta")
        layer.load_state_dict({name: params[f"{index}.{name}"] for name in ("weight", "bias")}, assign=True)
        x = layer(x).relu()
    return x.flatten(1)


@pytest.mark.parametrize(
    ("shape", "axes", "layers"),
    [
        ((9, 7), "hw", SMALL),
        ((1, 1), "hw", SMALL),
        ((9, 7, 3), "hwc", SMALL),
        ((3, 9, 7), "chw", SMALL),
        ((2, 9, 7, 3), "fhwc", SMALL),
        ((2, 3, 9, 7), "fchw", SMALL),
        ((35, 40, 1), "hwc", SMALL),
        ((36, 45, 3), "hwc", NATURE),
        ((4, 84, 84), "chw", NATURE),
    ],
)
def test_the_encoder_matches_torchs_layers_in_every_layout(shape, axes, layers):
    network, features = image_encoder(shape)
    variables, images = network.init(KEY), random.uniform(KEY, (2, *shape))
    ordered = torch.einsum(f"b{axes}->b{''.join(a for a in 'fchw' if a in axes)}", images)
    expected = with_torch(variables.params, layers, ordered.reshape(2, -1, *ordered.shape[-2:]))
    assert_close(network.apply(variables, images), expected)
    assert expected.shape == (2, features) and expected.any()


def test_weights_start_as_torchs_do():
    params = image_encoder((8, 8, 3))[0].init(KEY).params
    for index, fan_in in enumerate([3 * 9, 16 * 9]):
        assert 0.98 < params[f"{index}.weight"].abs().max() * fan_in**0.5 <= 1
        assert params[f"{index}.bias"].abs().max() * fan_in**0.5 <= 1


def test_an_ensemble_of_encoders_equals_a_loop():
    network, images = image_encoder((6, 6, 3))[0], random.uniform(KEY, (3, 6, 6, 3))
    members = frl.ensemble(network, 3)
    variables = members.init(KEY)
    expected = torch.stack([network.apply(tree.take(variables, i), images) for i in range(3)])
    assert_close(members.apply(variables, images), expected)
