"""`Learner`: a network's place in the state, and the gradient step that every phase shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from functional_rl import optim
from functional_rl.errors import InputError
from functional_rl.nets import Ensemble, Network
from functional_rl.optim import Optimizer
from functional_rl.settings import Declared, Setting
from functional_rl.types import TrainState, Variables

# A phase maps (state, batch, key) to a new state. Its batch is one minibatch, as networks see it.
Phase = Callable[[TrainState, Any, Tensor], TrainState]
Loss = Callable[[Variables], tuple[Tensor, Variables, dict[str, Tensor]]]


@dataclass(frozen=True)
class Learner:
    """A network that is trained under `name`, at the rate in the setting `rate`.

    Each member of an ensemble gets its own optimizer state, so clipping is per member.
    """

    name: str
    network: Network
    optimizer: Optimizer = field(default_factory=optim.adam)
    has_target: bool = False
    rate: str = "lr"

    def __post_init__(self) -> None:
        if not isinstance(self.network, Network):
            raise InputError(
                f"the {self.name} must be a Network, got a {type(self.network).__name__}; wrap a module factory in frl.from_module"
            )
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(
                f"the optimizer must come from frl.optim, such as frl.optim.adam() or frl.optim.from_torchopt(torchopt.adamax), got {self.optimizer!r}"
            )

    @property
    def declared(self) -> Declared:
        return Declared({self.rate: Setting(3e-4, help="a learning rate")}, ())

    @property
    def stacked_optimizer(self) -> Optimizer:
        """The optimizer as it runs on this learner's variables."""
        return optim.per_member(self.optimizer) if isinstance(self.network, Ensemble) else self.optimizer

    def descend(self, state: TrainState, loss: Loss) -> TrainState:
        """Take one step on `loss(variables) -> (scalar, variables with new statistics, metrics)`."""
        params, buffers = state.variables[self.name]

        def of_params(params: dict[str, Tensor]) -> tuple[Tensor, Any]:
            value, updated, metrics = loss(Variables(params, buffers))
            if value.ndim:
                raise InputError(f"the {self.name} loss must be one number, got shape {list(value.shape)}")
            return value, (updated.buffers, metrics)

        grads, (new_buffers, metrics) = torch.func.grad(of_params, has_aux=True)(params)
        params, optimizer_state = self.stacked_optimizer.update(
            grads, state.optimizers[self.name], params, state.settings[self.rate]
        )
        return record(state, metrics)._replace(
            variables={**state.variables, self.name: Variables(params, new_buffers)},
            optimizers={**state.optimizers, self.name: optimizer_state},
        )


def record(state: TrainState, metrics: Mapping[str, Tensor]) -> TrainState:
    """Store metrics, which the phase must have declared."""
    for name in metrics.keys() - state.metrics.keys():
        raise InputError(
            f"the metric {name!r} is not declared; decorate its phase with frl.declare(metrics=...)"
        )
    return state._replace(metrics={**state.metrics, **{name: x.detach() for name, x in metrics.items()}})
