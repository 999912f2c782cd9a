"""Layers for which torch has special kernels on a GPU, and an ensemble's outputs and gradients for each."""

import torch
from torch import nn
from torch.nn import functional

import functional_rl as frl


class MaskedAttention(nn.Linear):
    def __init__(self):
        super().__init__(16, 48)

    def forward(self, x):
        query, key, value = super().forward(x).unflatten(-1, (2, -1)).transpose(1, 2).chunk(3, -1)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        return functional.scaled_dot_product_attention(query, key, value, mask)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.core = kind(16, 8, batch_first=True)

    def forward(self, x):
        return self.core(x)[0]


# A factory, and the shape of its input.
LAYERS = {
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(4, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3)),
        (3, 4, 9, 9),
    ),
    "masked attention": (MaskedAttention, (3, 4, 16)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 8, 0.0, "gelu", batch_first=True), (3, 4, 16)),
    "lstm": (lambda: Recurrent(nn.LSTM), (3, 4, 16)),
    "gru": (lambda: Recurrent(nn.GRU), (3, 4, 16)),
}


def case(name):
    """`fn(variables, x)`, and its arguments on the CPU."""
    factory, shape = LAYERS[name]
    network = frl.ensemble(factory, 2)

    def loss(variables, x):
        outputs = network.apply(variables, x)
        return outputs.sin().mean(), outputs

    given = network.init(frl.key(0)), frl.random.normal(frl.key(1), shape)
    return torch.func.grad(loss, has_aux=True), given
