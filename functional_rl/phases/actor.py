"""The actor phase: the policy descends an objective of the critics' values."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from functional_rl import random
from functional_rl._base.errors import InputError
from functional_rl.core.batches import Transition
from functional_rl.core.settings import declare
from functional_rl.core.state import TrainState, Variables
from functional_rl.ops.distributions import Sample
from functional_rl.phases.critic import action_values
from functional_rl.phases.learner import Learner, Phase, loss_and_metrics, record
from functional_rl.phases.policies import Policy
from functional_rl.spaces import check_shape
from functional_rl.tree import Index


class Values(Protocol):
    """The online critics' values, [N, B], of an action at the batch's observations."""

    def __call__(self, action: Tensor, members: Index | None = None) -> Tensor: ...


# (q, the policy's sample, state, batch, key) -> a loss per row, or their mean.
ActorObjective = Callable[
    [Values, Sample, TrainState, Transition, Tensor], Tensor | tuple[Tensor, dict[str, Tensor]]
]


def first_critic_objective(
    q: Values, sample: Sample, state: TrainState, batch: Transition, key: Tensor
) -> Tensor:
    """An actor objective: climb the first critic, and run no other (TD3). Quantiles are averaged."""
    value = q(sample.action, slice(0, 1))[0]
    return -(value.mean(1) if value.ndim == 2 else value)


def _on_obs(policy: Policy, variables: Variables, batch: Transition, key: Tensor) -> tuple[Any, Variables]:
    return policy.training(variables, batch.obs, key)


def actor_update(
    policy: Policy,
    critics: Learner,
    objective: ActorObjective = first_critic_objective,
    then: Callable[[TrainState, Sample], TrainState] | None = None,
    forward: Callable[[Policy, Variables, Transition, Tensor], tuple[Any, Variables]] = _on_obs,
) -> Phase:
    """A phase: one gradient step of the policy, against the critics as they are now.

    `then(state, sample)` follows, with the sample that the objective saw. `forward` runs the policy on a
    batch.
    """

    @declare(objective, then, metrics=("actor_loss",))
    def phase(state: TrainState, batch: Transition, key: Tensor) -> TrainState:
        sample_key, actor_key, critic_key, objective_key = random.split(key, 4)

        def q(action: Tensor, members: Index | None = None) -> Tensor:
            return action_values(
                critics, state.variables[critics.name], batch.obs, action, critic_key, members
            )

        def actor_loss(variables: Variables) -> tuple[Tensor, Variables, tuple[dict[str, Tensor], Sample]]:
            distribution, updated = forward(policy, variables, batch, actor_key)
            sample = distribution.sample(sample_key)
            check_shape("the actor's action", sample.action, batch.action.shape)
            losses, metrics = loss_and_metrics(objective, objective(q, sample, state, batch, objective_key))
            if losses.shape not in ((), batch.reward.shape):
                raise InputError(
                    "an actor objective must return one value per row or their mean, "
                    f"got {list(losses.shape)}"
                )
            loss = losses.mean()
            return (
                loss,
                updated,
                ({"actor_loss": loss, **{name: x.mean() for name, x in metrics.items()}}, sample),
            )

        stepped, (metrics, sample) = policy.learner.descend_with_aux(state, actor_loss)
        stepped = record(stepped, metrics)
        return then(stepped, sample) if then else stepped

    return phase
