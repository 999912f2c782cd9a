"""PPO, A2C and REINFORCE: policy gradients on fresh rollouts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space

from functional_rl import ops, optim, phases
from functional_rl.agents.variants import variant
from functional_rl.errors import check_count
from functional_rl.exploration import Exploration, sampled
from functional_rl.nets import Network, combine, default_network, orthogonal_init
from functional_rl.nets.defaults import gsde_actor, with_log_std
from functional_rl.optim import Optimizer
from functional_rl.phases.assembly import with_known_defaults
from functional_rl.phases.critic import CriticLoss
from functional_rl.phases.policies import categorical_head, gaussian_head
from functional_rl.phases.policy_gradient import Advantage, PolicyObjective, policy_gradient_update
from functional_rl.phases.rollouts import assemble_on_policy
from functional_rl.spaces import Actions, BoxActions, Observations, actions_of
from functional_rl.types import Agent

_ROLLOUT_STEPS = 2048


def _layers(output_gain: float) -> dict[str, Any]:
    inits = {"hidden_init": orthogonal_init(math.sqrt(2)), "output_init": orthogonal_init(output_gain)}
    return {"activation": torch.tanh, **inits}


def _actor(
    given: Network | None,
    observations: Observations,
    actions: Actions,
    hidden: Sequence[int],
    exploration: Exploration,
) -> Network:
    continuous = isinstance(actions, BoxActions)
    if continuous and exploration.needs_loadings:
        return given or gsde_actor(observations, hidden, actions.size, **_layers(0.01))
    actor = given or default_network(observations, hidden, actions.size, **_layers(0.01))
    return with_log_std(actor, actions.size) if continuous else actor


def ppo(
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    hidden: Sequence[int] = (64, 64),
    actor: Network | None = None,
    value: Network | None = None,
    epochs: int = 10,
    batch_size: int | None = 64,
    normalize_advantages: bool = True,
    optimizer: Optimizer = optim.adam(eps=1e-5),
    advantage: Advantage = phases.gae_advantage,
    actor_objective: PolicyObjective = phases.clipped_objective,
    critic_loss: CriticLoss = ops.mse,
    exploration: Exploration = sampled(),
) -> Agent:
    """Proximal policy optimisation (Schulman et al., 2017), as in Stable-Baselines3.

    `actor` maps observations to logits or means, [B, A], and `value` to [B] or [B, 1]. A rollout
    may have any size; `updates_per_call` counts the updates on one of 2048 rows.
    """
    check_count("epochs", epochs)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    observations, actions = Observations(observation_space), actions_of(action_space)
    parts = {
        "actor": _actor(actor, observations, actions, hidden, exploration),
        "value": value or default_network(observations, hidden, 1, **_layers(1.0)),
    }
    # One learner, so that one norm clips both gradients.
    network = combine(parts, lambda calls, obs: (calls["actor"](obs), calls["value"](obs)))
    learner = phases.Learner("actor_critic", network, optimizer, max_grad_norm=0.5)
    head = gaussian_head if isinstance(actions, BoxActions) else categorical_head(actions.size)
    policy = phases.Policy(learner, lambda output: head(output[0]))
    agent = assemble_on_policy(
        observations,
        actions,
        policy,
        exploration,
        advantage,
        policy_gradient_update(
            policy, actor_objective, critic_loss, normalize_advantages=normalize_advantages
        ),
        epochs=epochs,
        batch_size=batch_size,
        updates_per_call=epochs * math.ceil(_ROLLOUT_STEPS / (batch_size or _ROLLOUT_STEPS)),
    )
    return with_known_defaults(agent, run={"rollout_steps": _ROLLOUT_STEPS})


@variant(
    ppo,
    without=["epochs", "batch_size"],
    normalize_advantages=False,
    optimizer=optim.rmsprop(eps=1e-5),
    actor_objective=phases.likelihood_objective,
)
def a2c(observation_space: Space[Any], action_space: Space[Any], **options: Any) -> Agent:
    """Advantage actor-critic (Mnih et al., 2016), as in Stable-Baselines3: one step per short rollout."""
    agent = ppo(observation_space, action_space, epochs=1, batch_size=None, **options)
    return with_known_defaults(agent, lr=7e-4, gae_lambda=1.0, run={"rollout_steps": 5})


@variant(a2c, normalize_advantages=True, optimizer=optim.adam(), advantage=phases.return_advantage)
def reinforce(observation_space: Space[Any], action_space: Space[Any], **options: Any) -> Agent:
    """REINFORCE with a learned baseline (Williams, 1992): one step per long rollout.

    The baseline stands in for the rest of an episode that a time limit or the rollout's end cuts.
    """
    return with_known_defaults(
        a2c(observation_space, action_space, **options), lr=3e-3, run={"rollout_steps": 1000}
    )
