"""Puts around an agent what a run's options and its environment call for."""

from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict

from functional_rl._base.errors import InputError
from functional_rl.agents import normalize_observations, normalize_rewards, with_action_masks, with_bfloat16
from functional_rl.core.agent import Agent
from functional_rl.envs.host.masks import WithMasks
from functional_rl.envs.host.teams import Team
from functional_rl.run.options import RunOptions
from functional_rl.spaces import MASK
from functional_rl.wrappers.teams import as_team


def agent_spaces(env: Any, spaces: tuple[Any, Any]) -> tuple[Any, Any]:
    """What the agent is built for: the spaces of one player, without a mask that the run has added."""
    if isinstance(env, Team):
        return env.agent_space, env.player_actions
    return (env.agent_space, spaces[1]) if isinstance(env, WithMasks) else spaces


def wrapped(agent: Agent, run: RunOptions, env: Any, space: Space[object], num_envs: int) -> Agent:
    """`space` is the agent's own observation space."""
    team = env if isinstance(env, Team) else None
    if run.separate_players and not team:
        raise InputError("separate_players needs a PettingZoo parallel environment")
    if agent.action_mask and isinstance(env, Team | WithMasks):
        space = team.player_space if team else env.observation_space
    if run.bfloat16:
        agent = with_bfloat16(agent)
    if run.normalize_observations:
        agent = normalize_observations(agent, space)
    if run.normalize_rewards and agent.learns_from != "dataset" and not run.online:
        agent = normalize_rewards(
            agent, num_envs * (len(team.players) if team and not run.separate_players else 1)
        )
    if run.action_masks and not agent.action_mask:
        if not isinstance(env, Team | WithMasks) and not (isinstance(space, Dict) and MASK in space.spaces):
            raise InputError(
                f"in a pure, vector or batched environment, the observation must hold the {MASK}"
            )
        agent = with_action_masks(agent, space)
    if team:
        agent = as_team(agent, team.player_space, team.action_space, len(team.players), run.separate_players)
    return agent
