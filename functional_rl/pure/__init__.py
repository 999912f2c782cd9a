"""Environments as pure functions, and whole runs on them."""

from collections.abc import Callable

from functional_rl.pure.classic import acrobot, cartpole, mountain_car, mountain_car_continuous, pendulum
from functional_rl.pure.environment import Env
from functional_rl.pure.games import courier
from functional_rl.pure.loop import Loop

__all__ = [
    "Env",
    "Loop",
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
