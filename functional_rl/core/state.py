"""What an agent has learned."""

from typing import Any, NamedTuple

from torch import Tensor

from functional_rl.tree import Tree


class Variables(NamedTuple):
    """A network's tensors: `params` are trained; `buffers` hold statistics and frozen weights."""

    params: dict[str, Any]
    buffers: dict[str, Any]


class TrainState(NamedTuple):
    """Everything that one run has learned. `variables`, `targets` and `optimizers` go by network.

    `step` counts inner updates. `extras` holds what is not a network, such as a normaliser.
    `metrics` describes the latest update and is never read by learning.
    """

    variables: dict[str, Variables]
    targets: dict[str, Variables]
    optimizers: dict[str, Tree]
    settings: dict[str, Tensor]
    key: Tensor
    step: Tensor
    metrics: dict[str, Tensor]
    extras: dict[str, Tree]
