"""DQN and its descendants: act greedily on learned values of discrete actions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import Space
from torch import Tensor

from functional_rl import nets, ops, optim, phases
from functional_rl._base.errors import InputError
from functional_rl.core.agent import Agent
from functional_rl.core.state import TrainState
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
from functional_rl.wrappers.arguments import checked_recipe
from functional_rl.wrappers.assuming import with_assumptions
from functional_rl.wrappers.defaults import with_defaults
from functional_rl.wrappers.variants import variant

if TYPE_CHECKING:
    from functional_rl.core.batches import Transition
    from functional_rl.core.pure_replay import Periodic
    from functional_rl.phases.critic import CriticLoss
    from functional_rl.phases.learner import Phase
    from functional_rl.phases.preparing import Prepare
    from functional_rl.phases.q_learning import GreedyRule
    from functional_rl.phases.targets import TargetRule
    from functional_rl.tree import Tree


@checked_recipe
def dqn(
    observation_space: Space[object],
    action_space: Space[object],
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
    value_head: phases.ValueHead | None = None,
    dueling: bool = False,
    noisy: bool = False,
    prepare: Sequence[Prepare[Transition]] = (),
    periodic: Sequence[Periodic] = (),
    planner: phases.Planner | None = None,
) -> Agent:
    """Deep Q-learning (Mnih et al., 2015), as in Stable-Baselines3. `critic` maps observations to [B, A].

    Pass `next_action=frl.phases.online_greedy` for double Q-learning. With a `value_head`, the critic
    has its outputs for each action. `dueling` and `noisy` are for the default critic. A noisy one explores
    by its noise, so its epsilon is 0 by default.
    """
    observations, actions = Observations(observation_space), actions_of(action_space, DiscreteActions)
    if critic and (dueling or noisy):
        raise InputError(
            "dueling and noisy build the default critic; for your own, see frl.nets.dueling and mlp"
        )
    outputs = (actions.size + dueling) * (value_head.size if value_head else 1)
    critic = critic or default_network(observations, hidden, outputs, noise=0.5 * noisy)
    critic = as_ensemble(nets.dueling(critic, actions.size) if dueling else critic, num_critics)
    critics = phases.Learner("critic", critic, optimizer, True, max_grad_norm=10.0, value_head=value_head)
    policy = phases.greedy_policy(critics, actions.size)
    target = phases.q_target(policy, next_action)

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
        td_error=phases.q_error(policy, target),
        value=value,
        prepare=prepare,
        periodic=periodic,
        planner=planner,
    )
    greedy = {name: 0.0 for name in ("epsilon_start", "epsilon_end") if noisy and name in agent.settings}
    return with_defaults(agent, lr=1e-4, **greedy, run={"batch_size": 32, "utd": 0.25, "warmup": 100})


def _unclipped(agent: Agent, run: dict[str, float], **values: float) -> Agent:
    # A swapped part may lack a setting.
    own = {name: x for name, x in values.items() if name in agent.settings}
    return with_defaults(agent, max_grad_norm=1e9, **own, run=run)


@variant(dqn, without=["critic_loss", "value_head"], hidden=(120, 84), optimizer=optim.adam(eps=0.01 / 128))
def c51(
    observation_space: Space[object],
    action_space: Space[object],
    *,
    num_atoms: int = 101,
    lowest_return: float | None = None,
    highest_return: float | None = None,
    **options: Any,
) -> Agent:
    """Categorical DQN (Bellemare et al., 2017), with CleanRL's defaults for classic control.

    It learns the chance of each of `num_atoms` discounted returns, whose range must suit the task. Left out,
    its ends are -100 and 100, and a single reward beyond such an end is refused.
    """
    low, least = (-100.0, -100.0) if lowest_return is None else (lowest_return, -math.inf)
    high, most = (100.0, 100.0) if highest_return is None else (highest_return, math.inf)
    head = phases.categorical_values(num_atoms, low, high)
    advice = (
        "Set lowest_return and highest_return (--lowest-return, --highest-return) to the range of the "
        "task's discounted returns"
    )
    if options.get("prepare") and None in (lowest_return, highest_return):
        raise InputError(
            f"a prepare part may add to the rewards, which the atoms would clip unseen. {advice}"
        )
    agent = dqn(observation_space, action_space, value_head=head, **options)
    agent = with_assumptions(agent, rewards=(least, most), advice=advice)
    run = {"batch_size": 128, "utd": 0.1, "warmup": 10_000, "replay_size": 10_000}
    return _unclipped(agent, run, lr=2.5e-4, target_period=50, epsilon_updates=24_000)


@variant(dqn, without=["critic_loss", "value_head"], optimizer=optim.adam(eps=0.01 / 32))
def qr_dqn(
    observation_space: Space[object], action_space: Space[object], *, num_quantiles: int = 200, **options: Any
) -> Agent:
    """Quantile regression DQN (Dabney et al., 2018), as in sb3-contrib.

    Its loss is summed over the quantiles.
    """
    head = phases.quantile_values(
        num_quantiles, lambda own, atoms: num_quantiles * ops.quantile_huber(own, atoms)
    )
    return _unclipped(dqn(observation_space, action_space, value_head=head, **options), {}, lr=5e-5)


@variant(
    dqn,
    without=["value_head", "dueling", "noisy", "planner"],
    hidden=(50, 50),
    num_critics=20,
    critic_loss=ops.mse,
    exploration=member_per_episode(),
)
def bootstrapped_dqn(
    observation_space: Space[object], action_space: Space[object], *, prior_scale: float = 5.0, **options: Any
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
