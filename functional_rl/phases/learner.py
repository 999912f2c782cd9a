"""`Learner`: a network's place in the state, and the gradient step that every phase shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from functional_rl import optim, tree
from functional_rl.errors import InputError
from functional_rl.nets import Ensemble, Network
from functional_rl.nets.network import check_network
from functional_rl.optim import Optimizer
from functional_rl.settings import Declared, Setting
from functional_rl.tree import Tree
from functional_rl.types import TrainState, Variables

# A phase maps (state, batch, key) to a new state. Its batch is one minibatch, as networks see it.
Phase = Callable[[TrainState, Any, Tensor], TrainState]
Loss = Callable[[Variables], tuple[Tensor, Variables, Tree]]


@dataclass(frozen=True)
class Learner:
    """A network that is trained under `name`, at the rate in the setting `rate`.

    With `max_grad_norm`, gradients are clipped by a setting of that name and default. Each member
    of an ensemble gets its own optimizer state, and is clipped alone.
    """

    name: str
    network: Network
    optimizer: Optimizer = field(default_factory=optim.adam)
    has_target: bool = False
    rate: str = "lr"
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        check_network(self.name, self.network)
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(
                "the optimizer must come from frl.optim, such as frl.optim.adam() or "
                f"frl.optim.from_torchopt(torchopt.adagrad), got {self.optimizer!r}"
            )

    @property
    def declared(self) -> Declared:
        settings = {self.rate: Setting(3e-4, help="a learning rate")}
        if self.max_grad_norm is not None:
            settings["max_grad_norm"] = Setting(self.max_grad_norm, low=1e-6, help="the longest gradient")
        return Declared(settings, ())

    def init_optimizer(self, variables: Variables) -> Tree:
        """A fresh optimizer state."""
        if not tree.leaves(variables.params):
            raise InputError(f"the {self.name} has no parameter to train")
        return self._stacked(self.optimizer).init(variables.params)

    def target(self, state: TrainState) -> Variables:
        """The target variables, or the online ones if this learner has no target."""
        return (state.targets if self.has_target else state.variables)[self.name]

    def descend(self, state: TrainState, loss: Loss) -> TrainState:
        """Take one step on `loss(variables) -> (scalar, variables with new statistics, metrics)`."""
        return record(*self.descend_with_aux(state, loss))

    def descend_with_aux(self, state: TrainState, loss: Loss) -> tuple[TrainState, Tree]:
        """As `descend`, but the loss's third result may be any tree, and is returned."""
        params, buffers = state.variables[self.name]

        def of_params(params: dict[str, Tensor]) -> tuple[Tensor, Any]:
            value, updated, others = loss(Variables(params, buffers))
            if value.ndim:
                raise InputError(f"the {self.name} loss must be one number, got shape {list(value.shape)}")
            return value, (updated.buffers, others)

        grads, (new_buffers, others) = torch.func.grad(of_params, has_aux=True)(params)
        optimizer = self.optimizer
        if self.max_grad_norm is not None:
            optimizer = optim.clipped(optimizer, state.settings["max_grad_norm"])
        params, optimizer_state = self._stacked(optimizer).update(
            grads, state.optimizers[self.name], params, state.settings[self.rate]
        )
        return state._replace(
            variables={**state.variables, self.name: Variables(params, new_buffers)},
            optimizers={**state.optimizers, self.name: optimizer_state},
        ), others

    def _stacked(self, optimizer: Optimizer) -> Optimizer:
        return optim.per_member(optimizer) if isinstance(self.network, Ensemble) else optimizer


def record(state: TrainState, metrics: Mapping[str, Tensor]) -> TrainState:
    """Store metrics, which the phase must have declared."""
    for name in metrics.keys() - state.metrics.keys():
        raise InputError(
            f"the metric {name!r} is not declared; decorate its phase with frl.declare(metrics=...)"
        )
    return state._replace(metrics={**state.metrics, **{name: x.detach() for name, x in metrics.items()}})
