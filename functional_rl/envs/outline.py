"""Says in a line what an environment is made of."""

from typing import Any

import gymnasium as gym

from functional_rl.envs.sources import layers_of


def outline(env: Any) -> str:
    """The wrappers, the class and the registered arguments, which tell most environments apart."""
    usual = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
    layers = [x for x in layers_of(env) if not isinstance(x, usual)]
    spec = getattr(layers[-1], "spec", None)
    plain = {name: x for name, x in (spec.kwargs if spec else {}).items() if isinstance(x, int | float | str)}
    return " ".join(
        [*(type(x).__name__ for x in layers), *(f"{name}={x}" for name, x in sorted(plain.items()))]
    )
