"""PPO-Lagrangian: policy gradients under a limit on each episode's cost."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Unpack

import torch
from gymnasium import Space
from torch import Tensor

from functional_rl import nets, optim, tree
from functional_rl.agents.on_policy import ppo
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Rollout
from functional_rl.core.settings import Setting, declare
from functional_rl.core.state import TrainState
from functional_rl.nets import Network
from functional_rl.ops.running_sums import RunningSums
from functional_rl.phases import Learner
from functional_rl.phases.second_values import second_value
from functional_rl.spaces import Observations
from functional_rl.wrappers.variants import variant

if TYPE_CHECKING:
    from functional_rl.agents.on_policy import Options

_ADAM = optim.adam()


def _first_multiplier(key: Tensor) -> tuple[Tensor, object]:
    multiplier = torch.full((), 0.001, dtype=torch.float32, device=key.device)
    return multiplier, _ADAM.init(multiplier)


@declare(
    signals=["cost"],
    metrics=["multiplier"],
    extras={"multiplier": _first_multiplier, "episode_costs": lambda key: RunningSums.empty(key.device)},
    cost_limit=Setting(25.0, low=-math.inf, help="the limit on the mean of an episode's undiscounted cost"),
    multiplier_lr=Setting(0.035, help="about how far the multiplier moves with each rollout"),
)
def _tune_multiplier(state: TrainState, rollout: Rollout, key: Tensor) -> tuple[TrainState, Rollout]:
    """One step on the mean cost of the episodes that ended in this rollout, if any did."""
    is_cut = rollout.terminated | rollout.truncated
    running, costs = state.extras["episode_costs"].added(rollout.signals["cost"], ~is_cut)
    ended = is_cut & rollout.valid
    slack = state.settings["cost_limit"] - _mean(costs, ended)
    multiplier, momentum = old = state.extras["multiplier"]
    multiplier, momentum = _ADAM.update(slack, momentum, multiplier, state.settings["multiplier_lr"])
    new = tree.map(lambda a, b: torch.where(ended.any(), a, b), (multiplier.clamp(min=0), momentum), old)
    extras = {**state.extras, "multiplier": new, "episode_costs": running}
    return state._replace(extras=extras, metrics={**state.metrics, "multiplier": new[0].clone()}), rollout


def _penalized(state: TrainState, rollout: Rollout, advantage: Tensor) -> Tensor:
    """The reward's advantage is standardised, and the cost's only centred."""
    gain, cost = (x - _mean(x, rollout.valid) for x in (advantage, rollout.signals["cost_value_advantage"]))
    multiplier: Tensor = state.extras["multiplier"][0]
    return (gain / (_mean(gain.square(), rollout.valid).sqrt() + 1e-8) - multiplier * cost) / (1 + multiplier)


def _mean(x: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, x, 0.0).sum() / counted.sum().clamp(min=1)


@variant(ppo, without=["actor_advantage"], normalize_advantages=False)
def ppo_lagrangian(
    observation_space: Space[object],
    action_space: Space[object],
    *,
    cost_value: Network | None = None,
    **options: Unpack[Options],
) -> Agent:
    """PPO that keeps the mean of an episode's summed `cost` within `cost_limit`, as in OmniSafe.

    Args:
        cost_value: Maps observations to the discounted cost to come, [B] or [B, 1].
        options: Those of `ppo`. Its `advantage` serves for the cost too.

    >>> from gymnasium.spaces import Box
    >>> ppo_lagrangian(Box(-1, 1, (3,)), Box(-1, 1, (1,))).signals
    ('cost',)
    """
    inits = {"hidden_init": nets.orthogonal_init(math.sqrt(2)), "output_init": nets.orthogonal_init(1.0)}
    cost_value = cost_value or nets.default_network(
        Observations(observation_space), options["hidden"], 1, activation=torch.tanh, **inits
    )
    critic = Learner("cost_value", cost_value, options["optimizer"], max_grad_norm=0.5)
    advantage = options["advantage"]

    @declare(advantage)
    def of_cost(state: TrainState, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        return advantage(state, rollout._replace(reward=rollout.signals["cost"]), value, next_value)

    score, fit = second_value(critic, of_cost)
    options["prepare"] = [*options["prepare"], _tune_multiplier, score]
    options["extra_learners"] = [critic, *options["extra_learners"]]
    options["extra_phases"] = [fit, *options["extra_phases"]]
    return ppo(observation_space, action_space, actor_advantage=_penalized, **options)
