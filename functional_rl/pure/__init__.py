"""Environments as pure functions, and whole runs on them."""

from functional_rl.envs.pure.abilities import catch, deep_sea, discounting_chain, memory_chain
from functional_rl.envs.pure.classic import acrobot, cartpole, mountain_car, mountain_car_continuous, pendulum
from functional_rl.envs.pure.environment import Env
from functional_rl.envs.pure.games import courier
from functional_rl.pure.loop import Loop

__all__ = [
    "Env",
    "Loop",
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
