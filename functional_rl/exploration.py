"""How an agent acts while it collects data. Noise is in half-ranges of the action space."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from functional_rl import random
from functional_rl.settings import Declared, Setting, declare, declared
from functional_rl.tree import Tree
from functional_rl.types import TrainState

__all__ = ["Exploration", "gaussian"]


def _remember_nothing(distribution: Any, key: Tensor) -> Tree:
    return ()


@dataclass(frozen=True)
class Exploration:
    """Chooses actions from the policy's distribution over N environments.

    `choose(state, distribution, carry, key)` returns `(action, extras, carry)`, and `extras` are
    stored with the transition. `init_carry(distribution, key)` starts N episodes.
    """

    choose: Callable[[TrainState, Any, Tree, Tensor], tuple[Tensor, Tree, Tree]]
    init_carry: Callable[[Any, Tensor], Tree] = _remember_nothing

    @property
    def declared(self) -> Declared:
        return declared(self.choose)


_NOISE = Setting(0.1, help="the deviation of exploration noise, in half-ranges")


def gaussian() -> Exploration:
    """Add independent normal noise, of deviation `exploration_noise`, to the greedy action."""

    @declare(exploration_noise=_NOISE)
    def choose(state: TrainState, distribution: Any, carry: Tree, key: Tensor) -> tuple[Tensor, Tree, Tree]:
        action = distribution.mode()
        return action + state.settings["exploration_noise"] * random.normal(key, action.shape), (), carry

    return Exploration(choose)
