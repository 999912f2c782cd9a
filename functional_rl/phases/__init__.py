"""The steps that algorithms share. A phase is a pure function `(state, batch, key) -> state`."""

from functional_rl.phases.actor import actor_update, first_critic_objective
from functional_rl.phases.critic import bootstrap, critic_update, mean_value, td_error
from functional_rl.phases.joint_critic import joint_critic_update
from functional_rl.phases.learner import Learner
from functional_rl.phases.pessimism import cloning_objective, conservative_penalty, diversity_penalty
from functional_rl.phases.policies import (
    Policy,
    smoothed_target_action,
    squashed_head,
    tanh_head,
    target_action,
)
from functional_rl.phases.policy_gradient import (
    clipped_objective,
    gae_advantage,
    likelihood_objective,
    return_advantage,
)
from functional_rl.phases.q_learning import online_greedy, target_greedy
from functional_rl.phases.targets import periodic_copy, soft_update, target_update
from functional_rl.phases.temperature import learned_temperature, sampled_action, soft_action, soft_objective

__all__ = [
    "Learner",
    "Policy",
    "actor_update",
    "bootstrap",
    "clipped_objective",
    "cloning_objective",
    "conservative_penalty",
    "critic_update",
    "diversity_penalty",
    "first_critic_objective",
    "gae_advantage",
    "joint_critic_update",
    "learned_temperature",
    "likelihood_objective",
    "mean_value",
    "online_greedy",
    "periodic_copy",
    "return_advantage",
    "sampled_action",
    "smoothed_target_action",
    "soft_action",
    "soft_objective",
    "soft_update",
    "squashed_head",
    "tanh_head",
    "target_action",
    "target_greedy",
    "target_update",
    "td_error",
]
