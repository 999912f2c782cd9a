"""`Recipe`: a built-in algorithm and its arguments as plain data, which a run folder can store."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from functional_rl import agents, exploration, ops, optim, phases
from functional_rl.errors import InputError
from functional_rl.run.fields import Field
from functional_rl.settings import check_names
from functional_rl.types import Agent

# The parts that can be chosen by name, for each argument of a recipe.
PARTS: dict[str, dict[str, Callable[[], Any]]] = {
    "critic_loss": {"mse": lambda: ops.mse, "half-mse": lambda: ops.half_mse, "huber": lambda: ops.huber},
    "reduction": {"min": lambda: ops.minimum, "mean": lambda: ops.mean},
    "optimizer": {"adam": optim.adam, "adamw": optim.adamw, "rmsprop": optim.rmsprop, "sgd": optim.sgd},
    "exploration": {
        "gaussian": exploration.gaussian,
        "ou": exploration.ornstein_uhlenbeck,
        "sampled": exploration.sampled,
        "gsde": exploration.gsde,
        "epsilon-greedy": exploration.epsilon_greedy,
        "member-per-episode": exploration.member_per_episode,
    },
    "next_action": {"max": lambda: phases.target_greedy, "double": lambda: phases.online_greedy},
}
_PLAIN: dict[Any, type] = {int: int, float: float, bool: bool, Sequence[int]: list}
_PLAIN |= {int | None: int, Sequence[int] | None: list}


def arguments(algorithm: str) -> dict[str, Field]:
    """The static arguments that `Recipe` accepts for an algorithm. A named part defaults to None."""
    check_names("algorithm", [algorithm], agents.RECIPES)
    found = {}
    for name, parameter in inspect.signature(agents.RECIPES[algorithm]).parameters.items():
        if _is_named_part(name, parameter.default):
            found[name] = Field(str, choices=tuple(PARTS[name]))
        elif isinstance(parameter.annotation, typing.Hashable) and parameter.annotation in _PLAIN:
            found[name] = Field(_PLAIN[parameter.annotation], parameter.default)
    return found


def _is_named_part(name: str, default: Any) -> bool:
    # Only Q-learning chooses its next action from values, and a quantile critic needs its own loss.
    if name == "next_action":
        return default is phases.target_greedy
    return name in PARTS and default is not ops.quantile_huber


class Recipe(NamedTuple):
    """An algorithm's name, and static arguments such as `{"hidden": [64, 64], "critic_loss": "huber"}`."""

    algorithm: str
    arguments: Mapping[str, Any] = {}

    def resolved(self) -> "Recipe":
        """The same recipe with every default written out."""
        known = arguments(self.algorithm)
        check_names(f"argument of {self.algorithm}", self.arguments, known)
        for name, value in self.arguments.items():
            if value is not None or known[name].kind is not int:  # The recipe knows where None has a meaning.
                known[name].check(name, value)
        defaults = {name: x.default for name, x in known.items() if x.default is not None}
        return Recipe(self.algorithm, {**defaults, **self.arguments})

    def build(self, observation_space: Space[Any], action_space: Space[Any]) -> Agent:
        """The agent for these spaces."""
        given = dict(self.resolved().arguments)
        for name in given.keys() & PARTS.keys():
            check_names(name, [given[name]], PARTS[name])
            given[name] = PARTS[name][given[name]]()
        try:
            return agents.RECIPES[self.algorithm](observation_space, action_space, **given)
        except InputError as error:
            raise InputError(f"{self.algorithm}: {error}") from error
