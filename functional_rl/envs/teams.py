"""`Team`: a PettingZoo parallel environment as an ordinary one, whose one agent acts for every player."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space

from functional_rl.envs.groups import as_reward
from functional_rl.envs.masks import MaskReader
from functional_rl.errors import InputError
from functional_rl.spaces import ABSENT, LAST_STEP, Observations, with_entries
from functional_rl.tree import Tree

STATE = "state"


def has_players(env: Any) -> bool:
    return hasattr(env, "possible_agents") and not isinstance(env, gym.Env)


class Team(gym.Env[Any, Any]):
    """Its reward is the mean of the players', and its episode lasts until the last of them is out.

    An agent for one player is built for `agent_space` and `player_actions`, and is shown `player_space`.
    """

    def __init__(self, game: Any, *, masks: bool, joint_state: bool) -> None:
        if hasattr(game, "agent_iter"):
            raise InputError("players who take turns are not supported; use the environment's parallel_env")
        self.game, self.players = game, list(game.possible_agents)
        self.metadata, self.render_mode = getattr(game, "metadata", {}), getattr(game, "render_mode", None)
        self._own, self.player_actions = (self._shared(x) for x in ("observation_space", "action_space"))
        self._adds_state = joint_state and STATE not in getattr(self._own, "spaces", ())
        self.agent_space = self._own
        if self._adds_state:
            everyone = Box(-np.inf, np.inf, (len(self.players) * gym.spaces.flatdim(self._own),))
            self.agent_space = Dict(with_entries(self._own, state=getattr(game, "state_space", everyone)))
        self._masks = MaskReader(self.agent_space, self.player_actions) if masks else None
        self.player_space = self._masks.space if self._masks else self.agent_space
        count = len(self.players)
        notes = {ABSENT: MultiBinary(count), LAST_STEP: Box(-np.inf, np.inf, (count, 3))}
        self.observation_space = Dict(with_entries(batch_space(self.player_space, count), **notes))
        self.action_space = _for_each(self.player_actions, count)

    def _shared(self, kind: str) -> Any:
        first, *others = (getattr(self.game, kind)(name) for name in self.players)
        for name, other in zip(self.players[1:], others, strict=True):
            if other != first:
                raise InputError(
                    f"all players need one {kind}, but {self.players[0]} has {first} and {name} has {other}; "
                    "pad them in a wrapper, as SuperSuit's pad_observations_v0 and pad_action_space_v0 do"
                )
        return first

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        # Each episode gets a seed from our generator, so that a record can bring the game back to it.
        obs, infos = self.game.reset(seed=int(self.np_random.integers(1 << 31)), options=options)
        self._latest = dict.fromkeys(
            self.players,
            Observations(self._own).map(lambda x: np.full(x.shape, getattr(x, "start", 0), x.dtype)),
        )
        return self._observation(obs, infos, np.zeros((len(self.players), 3))), {}

    def step(self, action: Any) -> Any:
        acting = set(self.game.agents)
        actions = {name: x for name, x in zip(self.players, action, strict=True) if name in acting}
        obs, rewards, terminated, truncated, infos = self.game.step(actions)
        outcome = np.array(
            [
                (as_reward(rewards.get(x, 0)), terminated.get(x, False), truncated.get(x, False))
                for x in self.players
            ],
            float,
        )
        is_over, is_cut = not self.game.agents, bool(outcome[:, 2].any())
        info: Any = next((infos[name] for name in self.players if infos.get(name)), {})
        seen = self._observation(obs, infos, outcome)
        return seen, float(outcome[:, 0].mean()), is_over and not is_cut, is_over and is_cut, info

    def _observation(self, obs: Any, infos: Any, outcome: Any) -> Any:
        self._latest |= {name: copy.deepcopy(obs[name]) for name in self.players if name in obs}
        rows, absent = list(self._latest.values()), [name not in self.game.agents for name in self.players]
        if self._adds_state:
            has_own = hasattr(self.game, "state_space")
            state = (
                self.game.state()
                if has_own
                else np.ravel([np.asarray(gym.spaces.flatten(self._own, x)) for x in rows])
            )
            rows = [with_entries(row, state=state) for row in rows]
        if self._masks:
            each = zip(rows, self.players, absent, strict=True)
            rows = [self._masks.added(row, infos.get(name), None, is_out) for row, name, is_out in each]
        stacked: Tree = Observations(self.player_space).map(lambda _, *leaves: np.stack(leaves), *rows)
        return with_entries(stacked, **{ABSENT: np.array(absent, np.int8), LAST_STEP: outcome})

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


def _for_each(actions: gym.Space[Any], count: int) -> gym.Space[Any]:
    if isinstance(actions, MultiDiscrete):
        return MultiDiscrete(np.stack([actions.nvec] * count), start=np.stack([actions.start] * count))
    return (
        MultiBinary([count, *actions.shape])
        if isinstance(actions, MultiBinary)
        else batch_space(actions, count)
    )
