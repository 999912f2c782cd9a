"""The steps that algorithms share. A phase is a pure function `(state, batch, key) -> state`."""

from functional_rl.phases.actor import actor_update, first_critic_objective
from functional_rl.phases.critic import bootstrap, critic_update, td_error
from functional_rl.phases.learner import Learner
from functional_rl.phases.policies import Policy, smoothed_target_action, tanh_head, target_action
from functional_rl.phases.targets import soft_update, target_update

__all__ = [
    "Learner",
    "Policy",
    "actor_update",
    "bootstrap",
    "critic_update",
    "first_critic_objective",
    "smoothed_target_action",
    "soft_update",
    "tanh_head",
    "target_action",
    "target_update",
    "td_error",
]
