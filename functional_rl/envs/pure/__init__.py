"""Environments as pure functions."""

from collections.abc import Callable

from functional_rl.envs.pure.abilities import catch, deep_sea, discounting_chain, memory_chain
from functional_rl.envs.pure.classic import acrobot, cartpole, mountain_car, mountain_car_continuous, pendulum
from functional_rl.envs.pure.environment import Env
from functional_rl.envs.pure.games import courier

__all__ = [
    "ENVS",
    "Env",
    "acrobot",
    "cartpole",
    "catch",
    "courier",
    "deep_sea",
    "discounting_chain",
    "memory_chain",
    "mountain_car",
    "mountain_car_continuous",
    "pendulum",
]

ENVS: dict[str, Callable[..., Env]] = {
    "frl/Acrobot-v1": acrobot,
    "frl/CartPole-v1": cartpole,
    "frl/Catch-v0": catch,
    "frl/Courier-v0": courier,
    "frl/DeepSea-v0": deep_sea,
    "frl/DiscountingChain-v0": discounting_chain,
    "frl/MemoryChain-v0": memory_chain,
    "frl/MountainCar-v0": mountain_car,
    "frl/MountainCarContinuous-v0": mountain_car_continuous,
    "frl/Pendulum-v1": pendulum,
}
