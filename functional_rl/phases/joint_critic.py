"""CrossQ's critic phase: no target network, and one forward pass for both ends of a transition."""

import torch
from torch import Tensor

from functional_rl import random, tree
from functional_rl.ops.reductions import Reduction
from functional_rl.phases.critic import CriticLoss, backup, per_row, regression, with_bonus
from functional_rl.phases.learner import Learner, Phase
from functional_rl.phases.policies import NextAction, Policy
from functional_rl.settings import declare
from functional_rl.types import TrainState, Transition, Variables


def joint_critic_update(
    critics: Learner, policy: Policy, next_action: NextAction, reduction: Reduction, loss: CriticLoss
) -> Phase:
    """A phase: one step of every critic, with current and next pairs normalised as one batch."""

    @declare(backup, next_action, reduction, loss, metrics=("critic_loss", "q"))
    def phase(state: TrainState, batch: Transition, key: Tensor) -> TrainState:
        action_key, dropout_key, reduction_key = random.split(key, 3)
        action, bonus = next_action(policy, state, batch.next_obs, action_key)
        both = tree.map(lambda *ends: torch.cat(ends), (batch.obs, batch.action), (batch.next_obs, action))

        def critic_loss(variables: Variables) -> tuple[Tensor, Variables, dict[str, Tensor]]:
            output, updated = critics.network.apply_train(variables, *both, key=dropout_key)
            values, next_values = per_row(critics, output, 2 * len(action)).chunk(2, 1)
            wanted = backup(state, batch, with_bonus(reduction(next_values.detach(), reduction_key), bonus))
            total, metrics = regression(loss, values, wanted.expand(len(values), *wanted.shape), batch.weight)
            return total, updated, {"critic_loss": total, "q": values.mean(), **metrics}

        return critics.descend(state, critic_loss)

    return phase
