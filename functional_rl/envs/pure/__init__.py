"""Environments as pure functions."""

from collections.abc import Callable

from functional_rl.envs.pure.classic import acrobot, cartpole, mountain_car, mountain_car_continuous, pendulum
from functional_rl.envs.pure.environment import Env
from functional_rl.envs.pure.games import courier

__all__ = [
    "ENVS",
    "Env",
    "acrobot",
    "cartpole",
    "courier",
    "mountain_car",
    "mountain_car_continuous",
    "pendulum",
]

ENVS: dict[str, Callable[[], Env]] = {
    "frl/Acrobot-v1": acrobot,
    "frl/CartPole-v1": cartpole,
    "frl/Courier-v0": courier,
    "frl/MountainCar-v0": mountain_car,
    "frl/MountainCarContinuous-v0": mountain_car_continuous,
    "frl/Pendulum-v1": pendulum,
}
