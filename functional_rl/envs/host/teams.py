"""`Team`: a PettingZoo parallel environment as an ordinary one, whose one agent acts for every player."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.groups import as_reward
from functional_rl.envs.host.masks import MaskReader
from functional_rl.spaces import ABSENT, CUT_UNSEEN, LAST_STEP, Observations, with_entries
from functional_rl.tree import Tree

STATE = "state"


def has_players(env: object) -> bool:
    # PettingZoo's spaces are methods that take a player's name.
    is_game = hasattr(env, "possible_agents") or callable(getattr(env, "action_space", None))
    return is_game and not isinstance(env, gym.Env | gym.vector.VectorEnv)


class Team(gym.Env[Tree, Tree]):
    """Its reward is the mean of the players', and its episode lasts until the last of them is out.

    A player is out once it is flagged as terminated or truncated, or leaves the game's `agents`. It is in
    again if it leaves that list and comes back. The last step's `info` holds the players' means.

    An agent for one player is built for `agent_space` and `player_actions`, and is shown `player_space`.
    """

    def __init__(self, game: Any, *, masks: bool, joint_state: bool) -> None:
        if hasattr(game, "agent_iter"):
            raise InputError(
                "players who take turns are not supported. If they can all act at once, use the "
                "environment's parallel_env, or pettingzoo.utils.aec_to_parallel"
            )
        if not len(getattr(game, "possible_agents", ())):
            raise InputError(
                "a PettingZoo environment must list every player who may ever join in possible_agents; set "
                "that in its __init__"
            )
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
                    "pad them in a wrapper, as SuperSuit's pad_observations_v0 and pad_action_space_v0 do, "
                    "and name it in --wrappers as MODULE:FUNCTION"
                )
        return first

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, object]]:
        super().reset(seed=seed)
        # Each episode gets a seed from our generator, so that a record can bring the game back to it.
        obs, infos = self.game.reset(seed=int(self.np_random.integers(1 << 31)), options=options)
        self._latest = dict.fromkeys(
            self.players,
            Observations(self._own).map(lambda x: np.full(x.shape, getattr(x, "start", 0), x.dtype)),
        )
        # Those whose episode has ended and who have not come back, and the last info of each player.
        self._ended: set[Any] = set()
        self._infos: dict[Hashable, Mapping[str, object]] = {}
        self._playing = self._listed = self._read_agents()
        return self._observation(obs, infos, np.zeros((len(self.players), 3))), {}

    def _read_agents(self) -> set[Hashable]:
        if not hasattr(self.game, "agents"):
            raise InputError("a PettingZoo environment must list who is playing in agents; set that in reset")
        listed = set(self.game.agents)
        if not listed.issubset(self.players):
            stranger = next(name for name in self.game.agents if name not in self.players)
            raise InputError(f"{stranger} is in the environment's agents; add it to possible_agents too")
        return listed

    def step(self, action: Tree) -> tuple[Tree, SupportsFloat, bool, bool, dict[str, object]]:
        chosen = dict(zip(self.players, action, strict=True))
        actions = {name: x for name, x in chosen.items() if name in self._playing}
        if self._listed != self._playing:
            actions = _Actions(actions, chosen)
        obs, rewards, terminated, truncated, infos = self.game.step(actions)
        listed, played = self._read_agents(), self._playing
        self._ended -= listed - self._listed
        outcome = np.array(
            [
                (0, 0, 0)
                if x in self._ended
                else (as_reward(rewards.get(x, 0)), terminated.get(x, False), truncated.get(x, False))
                for x in self.players
            ],
            float,
        )
        present = played | (listed - self._ended)
        flagged = {
            name for name, (_, *flags) in zip(self.players, outcome.tolist(), strict=True) if any(flags)
        }
        self._listed, self._playing = listed, listed - self._ended - flagged
        is_over, is_cut = not self._playing, bool(outcome[:, 2].any())
        for name in present - self._playing:
            self._ended.add(name)
            row = outcome[self.players.index(name)]
            if name not in flagged:
                # One who just leaves ends as the game does, or else for good.
                row[2 if is_over and is_cut else 1] = 1
            if not row[1] and name not in obs:
                row[2] = CUT_UNSEEN
            self._infos[name] = copy.copy(infos.get(name)) or {}
        info = _mean_info([self._infos[x] for x in self.players if x in self._infos]) if is_over else {}
        seen = self._observation(obs, infos, outcome)
        return seen, float(outcome[:, 0].mean()), is_over and not is_cut, is_over and is_cut, info

    def _observation(self, obs: Tree, infos: Tree, outcome: Array) -> Tree:
        self._latest |= {name: copy.deepcopy(obs[name]) for name in self.players if name in obs}
        rows, absent = list(self._latest.values()), [name not in self._playing for name in self.players]
        if self._adds_state:
            has_own = hasattr(self.game, "state_space")
            state = (
                self.game.state()
                if has_own
                else np.ravel([np.asarray(gym.spaces.flatten(self._own, x)) for x in rows])
            )
            rows = [with_entries(row, state=state) for row in rows]
        if self._masks:
            self._offered: Mapping[Hashable, Tree] | None = None
            rows = [
                self._masks.added(row, infos.get(name), functools.partial(self._ask_mask, name), is_out)
                for row, name, is_out in zip(rows, self.players, absent, strict=True)
            ]
        stacked: Tree = Observations(self.player_space).map(lambda _, *leaves: np.stack(leaves), *rows)
        return with_entries(stacked, **{ABSENT: np.array(absent, np.int8), LAST_STEP: outcome})

    def _ask_mask(self, name: object) -> Tree:
        """The player's part of what the game's `action_masks()` returns, which is called once in a step."""
        if self._offered is None:
            owners: list[object] = [self.game, getattr(self.game, "unwrapped", None)]
            method = next((x.action_masks for x in owners if hasattr(x, "action_masks")), None)
            if method is None or not self._playing:
                return None
            self._offered = _masks_by_player(method)
        if name in self._playing and name not in self._offered:
            raise InputError(f"the environment's action_masks() returned no mask for {name}, who is playing")
        return self._offered.get(name)

    def render(self) -> Tree:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class _Actions(dict[Hashable, Tree]):
    """The actions of those who are playing. A game that still lists the others may look theirs up too."""

    def __init__(self, playing: Mapping[Hashable, Tree], everyone: Mapping[Hashable, Tree]) -> None:
        super().__init__(playing)
        self._everyone = everyone

    def __missing__(self, name: object) -> Tree:
        return self._everyone[name]


def _masks_by_player(method: Callable[[], object]) -> Mapping[Hashable, Tree]:
    rule = "a game's action_masks() must take no argument, and return a dict with each player's mask"
    try:
        masks = method()
    except TypeError as error:
        raise InputError(f"{rule}, but it raised {error!r}") from error
    if not isinstance(masks, Mapping):
        raise InputError(f"{rule}, but it returned {masks!r:.80}")
    return masks


def _mean_info(infos: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """Each key's mean over those who give it. What is not one number is passed on, for the log to refuse."""
    means: dict[str, object] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        numbers = []
        for value in (info[key] for info in infos if key in info):
            try:
                numbers.append(np.asarray(value, float).item())
            except (TypeError, ValueError, RuntimeError):
                means[key] = value
        known = [x for x in numbers if not np.isnan(x)]
        means.setdefault(key, sum(known) / len(known) if known else np.nan)
    return means


def _for_each(actions: gym.Space[object], count: int) -> gym.Space[object]:
    if isinstance(actions, MultiDiscrete):
        return MultiDiscrete(np.stack([actions.nvec] * count), start=np.stack([actions.start] * count))
    return (
        MultiBinary([count, *actions.shape])
        if isinstance(actions, MultiBinary)
        else batch_space(actions, count)
    )
