"""The steps that algorithms share. A phase is a pure function `(state, batch, key) -> state`."""

from functional_rl.phases.actor import actor_update, first_critic_objective
from functional_rl.phases.critic import (
    action_values,
    backup,
    bootstrap,
    critic_update,
    mean_value,
    regression,
    td_error,
)
from functional_rl.phases.implicit import value_and_actor_update, value_backup
from functional_rl.phases.joint_critic import joint_critic_update
from functional_rl.phases.learner import Learner, descend_together
from functional_rl.phases.pessimism import cloning_objective, conservative_penalty, diversity_penalty
from functional_rl.phases.policies import (
    Policy,
    bounded_mean_head,
    categorical_head,
    gaussian_head,
    head_for,
    smoothed_target_action,
    squashed_head,
    tanh_head,
    target_action,
)
from functional_rl.phases.policy_gradient import (
    clipped_objective,
    gae_advantage,
    likelihood_objective,
    policy_gradient_update,
    return_advantage,
)
from functional_rl.phases.q_learning import (
    greedy_policy,
    online_greedy,
    q_target,
    q_update,
    taken_values,
    target_greedy,
)
from functional_rl.phases.sequences import sequence_q_update
from functional_rl.phases.targets import periodic_copy, soft_update, target_update
from functional_rl.phases.temperature import learned_temperature, sampled_action, soft_action, soft_objective

__all__ = [
    "Learner",
    "Policy",
    "action_values",
    "actor_update",
    "backup",
    "bootstrap",
    "bounded_mean_head",
    "categorical_head",
    "clipped_objective",
    "cloning_objective",
    "conservative_penalty",
    "critic_update",
    "descend_together",
    "diversity_penalty",
    "first_critic_objective",
    "gae_advantage",
    "gaussian_head",
    "greedy_policy",
    "head_for",
    "joint_critic_update",
    "learned_temperature",
    "likelihood_objective",
    "mean_value",
    "online_greedy",
    "periodic_copy",
    "policy_gradient_update",
    "q_target",
    "q_update",
    "regression",
    "return_advantage",
    "sampled_action",
    "sequence_q_update",
    "smoothed_target_action",
    "soft_action",
    "soft_objective",
    "soft_update",
    "squashed_head",
    "taken_values",
    "tanh_head",
    "target_action",
    "target_greedy",
    "target_update",
    "td_error",
    "value_and_actor_update",
    "value_backup",
]
