"""The network that a recipe builds for a space when it is given none."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from functional_rl import tree
from functional_rl.nets.network import Network
from functional_rl.nets.perceptron import mlp
from functional_rl.spaces import Observations
from functional_rl.tree import Tree
from functional_rl.types import Variables


def default_network(
    observations: Observations, hidden: Sequence[int], outputs: int, action_size: int = 0, **options: Any
) -> Network:
    """An `mlp` over the flattened observation and, if `action_size` is set, an action."""
    head = mlp(observations.size + action_size, hidden, outputs, **options)

    def forward(variables: Variables, inputs: tuple[Tree, ...], key: Tensor | None, training: bool) -> Any:
        flat = tuple(_flatten(leaf) for leaf in tree.leaves(inputs))
        return head.forward(variables, flat, key, training)

    return Network(head.init, forward)


def _flatten(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1) if leaf.ndim == 1 else leaf.flatten(1)
