"""One recipe per algorithm: `frl.agents.NAME(observation_space, action_space, ...)` returns an `Agent`."""

from collections.abc import Callable

from functional_rl.agents.deterministic import ddpg, td3
from functional_rl.agents.offline import cql, edac, iql, sac_n, td3_bc
from functional_rl.agents.on_policy import a2c, ppo, reinforce
from functional_rl.agents.recurrent import recurrent_dqn, recurrent_ppo
from functional_rl.agents.soft import crossq, droq, redq, sac, tqc
from functional_rl.agents.value_based import bootstrapped_dqn, dqn
from functional_rl.agents.wrappers.defaults import with_defaults
from functional_rl.agents.wrappers.masking import with_action_masks
from functional_rl.agents.wrappers.normalization import normalize_observations, normalize_rewards
from functional_rl.agents.wrappers.precision import with_bfloat16
from functional_rl.agents.wrappers.variants import variant
from functional_rl.phases.assembly import assemble
from functional_rl.phases.rollouts import assemble_on_policy
from functional_rl.types import Agent

_ONLINE = (td3, ddpg, sac, redq, droq, tqc, crossq, dqn, bootstrapped_dqn, ppo, a2c, reinforce)
_WITH_MEMORY = (recurrent_ppo, recurrent_dqn)
RECIPES: dict[str, Callable[..., Agent]] = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (*_ONLINE, *_WITH_MEMORY, td3_bc, iql, cql, sac_n, edac)
}

__all__ = [
    "a2c",
    "assemble",
    "assemble_on_policy",
    "bootstrapped_dqn",
    "cql",
    "crossq",
    "ddpg",
    "dqn",
    "droq",
    "edac",
    "iql",
    "normalize_observations",
    "normalize_rewards",
    "ppo",
    "recurrent_dqn",
    "recurrent_ppo",
    "redq",
    "reinforce",
    "sac",
    "sac_n",
    "td3",
    "td3_bc",
    "tqc",
    "variant",
    "with_action_masks",
    "with_bfloat16",
    "with_defaults",
]
