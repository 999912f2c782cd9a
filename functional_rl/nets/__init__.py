"""Networks as pure functions of their variables."""

from functional_rl.nets.defaults import default_network
from functional_rl.nets.ensembles import Ensemble, ensemble
from functional_rl.nets.network import Network
from functional_rl.nets.perceptron import mlp, orthogonal_init

__all__ = ["Ensemble", "Network", "default_network", "ensemble", "mlp", "orthogonal_init"]
