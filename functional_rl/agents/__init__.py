"""One recipe per algorithm: `frl.agents.NAME(observation_space, action_space, ...)` returns an `Agent`."""

from functional_rl.agents.assembly import assemble
from functional_rl.agents.deterministic import ddpg, td3

RECIPES = {recipe.__name__.replace("_", "-"): recipe for recipe in (ddpg, td3)}

__all__ = ["assemble", "ddpg", "td3"]
