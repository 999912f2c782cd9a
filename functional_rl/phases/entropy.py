"""The entropy temperature of soft actor-critics, and the rules that read it."""

from collections.abc import Callable

from torch import Tensor

from functional_rl.core.batches import Transition
from functional_rl.core.settings import Setting, declare
from functional_rl.core.state import TrainState, Variables
from functional_rl.nets.combinators import parameter
from functional_rl.ops.distributions import Sample
from functional_rl.ops.reductions import Reduction, minimum
from functional_rl.optim import Optimizer
from functional_rl.phases.actor import ActorObjective, Values
from functional_rl.phases.learner import Learner
from functional_rl.phases.policies import Policy
from functional_rl.tree import Tree

_NAME = "temperature"


@declare(alpha=Setting(1.0, help="the entropy temperature; where it is learned, its first value"))
def temperature(state: TrainState) -> Tensor:
    """The setting `alpha`, times the learned factor if there is one."""
    learned = state.variables.get(_NAME)
    return state.settings["alpha"] * (1.0 if learned is None else learned.params["value"].exp())


def learned_temperature(
    optimizer: Optimizer, target_entropy: float
) -> tuple[Learner, Callable[..., TrainState]]:
    """A learner for the temperature, and the step to give to `actor_update` as `then`.

    The step is `(state, sample, share=1.0) -> state`, and steers towards that share of the target entropy.
    """
    learner = Learner(_NAME, parameter(()), optimizer)
    wanted = Setting(
        target_entropy, low=-float("inf"), help="the entropy that the temperature steers towards"
    )

    @declare(temperature, metrics=("temperature", "entropy"), target_entropy=wanted)
    def step(state: TrainState, sample: Sample, share: Tensor | float = 1.0) -> TrainState:
        metrics = {"temperature": temperature(state), "entropy": -sample.log_prob.mean()}

        def loss(variables: Variables) -> tuple[Tensor, Variables, dict[str, Tensor]]:
            excess = metrics["entropy"] - share * state.settings["target_entropy"]
            return learner.network.apply(variables) * excess, variables, metrics

        return learner.descend(state, loss)

    return learner, step


def sampled_action(policy: Policy, state: TrainState, next_obs: Tree, key: Tensor) -> tuple[Tensor, float]:
    """A next-action rule: a draw from the online policy, with no entropy bonus (CQL)."""
    return policy(state, next_obs).sample(key).action, 0.0


@declare(temperature)
def soft_action(policy: Policy, state: TrainState, next_obs: Tree, key: Tensor) -> tuple[Tensor, Tensor]:
    """A next-action rule: a draw from the online policy, with its entropy bonus (SAC)."""
    action, log_prob = policy(state, next_obs).sample(key)
    return action, -temperature(state) * log_prob


def soft_objective(reduction: Reduction = minimum) -> ActorObjective:
    """An actor objective: climb the reduced value plus the entropy. Quantiles are averaged."""

    @declare(temperature, reduction)
    def objective(q: Values, sample: Sample, state: TrainState, batch: Transition, key: Tensor) -> Tensor:
        value = reduction(q(sample.action), key)
        return temperature(state) * sample.log_prob - (value.mean(1) if value.ndim == 2 else value)

    return objective
