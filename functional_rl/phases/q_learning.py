"""Q-learning over discrete actions, for an ensemble whose members each follow their own target."""

from collections.abc import Callable

from torch import Tensor

from functional_rl import random
from functional_rl.errors import InputError
from functional_rl.nets.noise import noise_from
from functional_rl.ops.distributions import ActionValues, pick
from functional_rl.phases.critic import CriticLoss, Target, backup, regression
from functional_rl.phases.learner import Learner, Phase
from functional_rl.phases.policies import Policy
from functional_rl.settings import declare
from functional_rl.spaces import check_shape
from functional_rl.tree import Tree
from functional_rl.types import TrainState, Transition, Variables, present

# (online values, target values), each [N, B, A], -> the next actions, [N, B].
GreedyRule = Callable[[Tensor, Tensor], Tensor]


def target_greedy(online: Tensor, target: Tensor) -> Tensor:
    """A next-action rule: the target network chooses, and values its choice (DQN)."""
    return target.argmax(-1)


def online_greedy(online: Tensor, target: Tensor) -> Tensor:
    """A next-action rule: the online network chooses, and the target values the choice (double Q)."""
    return online.argmax(-1)


def greedy_policy(critics: Learner, size: int) -> Policy:
    """Read an ensemble's output as the values of `size` actions."""

    def head(output: Tree) -> ActionValues:
        if not isinstance(output, Tensor) or output.shape[2:] != (size,):
            got = list(output.shape[1:]) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"a Q-network must return one tensor of shape [B, {size}], got {got}")
        return ActionValues(output)

    return Policy(critics, head, noisy=True)


def taken_values(distribution: ActionValues, action: Tensor) -> Tensor:
    """Each member's value of the actions, [N, B]."""
    return pick(distribution.values, action.expand(distribution.values.shape[:2]))


def q_target(policy: Policy, next_action: GreedyRule) -> Target:
    """Each member's own TD target, [N, B]."""

    @declare(backup, next_action)
    def target(state: TrainState, batch: Transition, key: Tensor) -> Tensor:
        with noise_from(key):
            values = policy.of(policy.learner.target(state), batch.next_obs).values
            action = next_action(policy(state, batch.next_obs).values, values)
        return backup(state, batch, pick(values, action).T).T

    return target


def q_update(policy: Policy, target: Target, loss: CriticLoss) -> Phase:
    """A phase: one step of every member. A row counts for those that its `extras["mask"]` names, if any."""

    @declare(target, loss, metrics=("critic_loss", "q"))
    def phase(state: TrainState, batch: Transition, key: Tensor) -> TrainState:
        target_key, dropout_key = random.split(key)
        wanted, weight = target(state, batch, target_key), batch.weight
        if isinstance(batch.extras, dict) and "mask" in batch.extras:
            check_shape("the mask", batch.extras["mask"], wanted.T.shape)
            weight = batch.extras["mask"].T * (weight if present(weight) else 1.0)

        def q_loss(variables: Variables) -> tuple[Tensor, Variables, dict[str, Tensor]]:
            distribution, updated = policy.training(variables, batch.obs, dropout_key)
            values = taken_values(distribution, batch.action)
            total, metrics = regression(loss, values, wanted, weight)
            return total, updated, {"critic_loss": total, "q": values.mean(), **metrics}

        return policy.learner.descend(state, q_loss)

    return phase
