"""`ensemble`: N networks of one architecture, with their variables stacked along axis 0."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from functional_rl import random, tree
from functional_rl.errors import InputError, check_count
from functional_rl.nets.network import Network
from functional_rl.tree import Tree
from functional_rl.types import Variables


@dataclass(frozen=True)
class Ensemble(Network):
    """A `Network` of `size` members. `apply` shares its inputs, and every output leads with [size].

    Variables narrowed with `frl.tree.take` run only the members that they hold.
    """

    member: Network
    size: int
    sequential: bool

    def apply_each(self, variables: Variables, *inputs: Tree, key: Tensor | None = None) -> Tree:
        """As `apply`, but every input leads with [size] and each member gets its own row."""
        return _forward(self.member, self.sequential, 0, variables, inputs, key, False)[0]

    def apply_train_each(
        self, variables: Variables, *inputs: Tree, key: Tensor | None = None
    ) -> tuple[Tree, Variables]:
        """As `apply_train`, but every input leads with [size] and each member gets its own row."""
        output, buffers = _forward(self.member, self.sequential, 0, variables, inputs, key, True)
        return output, Variables(variables.params, buffers)


def ensemble(network: Network, size: int, *, sequential: bool = False) -> Ensemble:
    """Run `size` independently initialised copies of a network in one batched pass.

    `sequential` loops over the members instead, for layers that vmap cannot batch.
    """
    if not isinstance(network, Network):
        raise InputError(
            f"ensemble takes a Network, got a {type(network).__name__}; wrap a module factory in frl.from_module"
        )
    check_count("the ensemble size", size)

    def init(key: Tensor) -> Variables:
        return tree.stack([network.init(member_key) for member_key in random.split(key, size)])

    return Ensemble(init, functools.partial(_forward, network, sequential, None), network, size, sequential)


def _forward(
    member: Network,
    sequential: bool,
    input_axis: int | None,
    variables: Variables,
    inputs: tuple[Tree, ...],
    key: Tensor | None,
    training: bool,
) -> tuple[Tree, dict[str, Any]]:
    size = tree.leading_size(variables, "an ensemble's variables")
    if input_axis == 0 and (rows := tree.leading_size(inputs, "per-member inputs")) != size:
        raise InputError(f"per-member inputs must lead with [{size}], got [{rows}]")
    keys = None if key is None else random.split(key, size)

    def one(variables: Variables, key: Tensor | None, own_inputs: Tree) -> tuple[Tree, dict[str, Any]]:
        return member.forward(variables, inputs if input_axis is None else own_inputs, key, training)

    mapped = (variables, keys, None if input_axis is None else inputs)
    if sequential:
        return tree.stack([one(*tree.take(mapped, i)) for i in range(size)])
    return tree.vmap(one)(*mapped)
