"""`evaluate`: the greedy policy's returns, on the same episodes every time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from functional_rl import tree
from functional_rl.envs.collector import finite_actions
from functional_rl.envs.environments import Environments
from functional_rl.envs.groups import Array
from functional_rl.envs.infos import totals
from functional_rl.errors import InputError, check_count
from functional_rl.tree import Tree
from functional_rl.types import TrainState

LONGEST_EPISODE = 200_000


def evaluate(act: Callable[[Tree, Tree], Tensor], state: Tree, envs: Environments, episodes: int) -> Array:
    """Return [P, episodes] undiscounted returns of a population's `act`, which may be jitted.

    The environments are seeded afresh. A member with a NaN action or weight gets NaN returns.
    """
    return play(act, state, envs, episodes).returns


class Played(NamedTuple):
    """The returns, [P, episodes], and the logs' columns for the episodes' `info`."""

    returns: Array
    infos: dict[str, list[Any]]


def play(act: Callable[[Tree, Tree], Tensor], state: Tree, envs: Environments, episodes: int) -> Played:
    check_count("episodes", episodes)
    members, slots = envs.shape
    device = tree.leaves(state)[0].device
    returns, infos = np.zeros((members, episodes)), np.full((members, episodes, len(envs.infos.keys)), np.nan)
    # Each slot plays a fixed share. Taking the first episodes to finish would favour short ones.
    episode = np.tile(np.arange(slots), (members, 1))
    length = np.zeros(envs.shape, np.int64)
    obs = envs.reset()
    while (wanted := episode < episodes).any():
        actions, diverged = finite_actions(act(state, envs.as_tree(obs, device)).cpu().numpy(), envs)
        returns[diverged], episode[diverged] = np.nan, episodes
        wanted[diverged] = False
        out = envs.step(actions, wanted)
        returns[np.nonzero(out.valid)[0], episode[out.valid]] += out.reward[out.valid]
        ended = out.valid & (out.terminated | out.truncated)
        infos[np.nonzero(ended)[0], episode[ended]] = envs.infos.latest[ended]
        episode += slots * ended
        obs, length = out.obs, np.where(ended, 0, length + out.valid)
        if length.max() >= LONGEST_EPISODE:
            raise InputError(
                f"an evaluation episode passed {LONGEST_EPISODE} steps; "
                "wrap the environment in gymnasium.wrappers.TimeLimit"
            )
    if isinstance(state, TrainState):
        # The argmax of NaN is a valid action.
        for weights in tree.leaves([x.params for x in state.variables.values()]):
            returns[weights.reshape(members, -1).isnan().any(1).cpu().numpy()] = np.nan
    return Played(returns, envs.infos.columns(*totals(infos)))
