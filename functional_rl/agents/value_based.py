"""DQN and Bootstrapped DQN: act greedily on learned values of discrete actions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import Space
from torch import Tensor

from functional_rl import ops, optim, phases
from functional_rl.agents.wrappers.defaults import with_defaults
from functional_rl.agents.wrappers.variants import variant
from functional_rl.errors import InputError
from functional_rl.exploration import Exploration, epsilon_greedy, member_per_episode
from functional_rl.nets import (
    Ensemble,
    Network,
    as_ensemble,
    default_network,
    ensemble,
    with_prior,
)
from functional_rl.optim import Optimizer
from functional_rl.phases import Learner
from functional_rl.phases.assembly import assemble
from functional_rl.spaces import DiscreteActions, Observations, actions_of
from functional_rl.types import Agent, TrainState, Transition

if TYPE_CHECKING:
    from functional_rl.phases.critic import CriticLoss
    from functional_rl.phases.learner import Phase
    from functional_rl.phases.q_learning import GreedyRule
    from functional_rl.phases.targets import TargetRule
    from functional_rl.tree import Tree


def dqn(
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    hidden: Sequence[int] = (64, 64),
    critic: Network | None = None,
    num_critics: int = 1,
    optimizer: Optimizer = optim.adam(),
    critic_loss: CriticLoss = ops.huber,
    next_action: GreedyRule = phases.target_greedy,
    target_rule: TargetRule = phases.periodic_copy,
    exploration: Exploration = epsilon_greedy(),
    extra_learners: Sequence[Learner] = (),
    extra_phases: Sequence[Phase] = (),
) -> Agent:
    """Deep Q-learning (Mnih et al., 2015), as in Stable-Baselines3. `critic` maps observations to [B, A].

    Pass `next_action=frl.phases.online_greedy` for double Q-learning.
    """
    observations, actions = Observations(observation_space), actions_of(action_space, DiscreteActions)
    critic = as_ensemble(critic or default_network(observations, hidden, actions.size), num_critics)
    critics = phases.Learner("critic", critic, optimizer, has_target=True, max_grad_norm=10.0)
    policy = phases.greedy_policy(critics, actions.size)
    target = phases.q_target(policy, next_action)

    def td_error(state: TrainState, batch: Transition, key: Tensor) -> Tensor:
        return (
            (phases.taken_values(policy(state, batch.obs), batch.action) - target(state, batch, key))
            .abs()
            .mean(0)
        )

    def value(state: TrainState, obs: Tree, action: Tensor) -> Tensor:
        return phases.taken_values(policy(state, obs), action).mean(0)

    agent = assemble(
        observations,
        actions,
        [critics, *extra_learners],
        policy,
        exploration,
        update=[phases.q_update(policy, target, critic_loss), *extra_phases],
        finish=[phases.target_update(critics, rule=target_rule)],
        td_error=td_error,
        value=value,
    )
    return with_defaults(agent, lr=1e-4, run={"batch_size": 32, "utd": 0.25, "warmup": 100})


@variant(dqn, hidden=(50, 50), num_critics=20, critic_loss=ops.mse, exploration=member_per_episode())
def bootstrapped_dqn(
    observation_space: Space[Any], action_space: Space[Any], *, prior_scale: float = 5.0, **options: Any
) -> Agent:
    """Bootstrapped DQN with random priors (Osband et al., 2018), as in bsuite.

    Each member is `critic` plus `prior_scale` times a frozen random copy, and has its own target. For a
    layer that vmap cannot batch, `critic` may be all the members, as an ensemble with `sequential=True`.
    """
    observations, size = Observations(observation_space), actions_of(action_space, DiscreteActions).size
    critic = options["critic"] or default_network(observations, options["hidden"], size)
    options["critic"] = with_prior(critic, prior_scale)
    if isinstance(critic, Ensemble):
        if not critic.sequential:
            raise InputError("the critic of bootstrapped_dqn is one member, not an ensemble; set num_critics")
        members = ensemble(with_prior(critic.member, prior_scale), critic.size, sequential=True)
        options["critic"] = dataclasses.replace(members, init=options["critic"].init)
    agent = dqn(observation_space, action_space, **options)
    # Another target rule has no period.
    period = {"target_period": 4} if "target_period" in agent.settings else {}
    return with_defaults(agent, lr=1e-3, **period, run={"batch_size": 128, "utd": 1.0, "warmup": 128})
