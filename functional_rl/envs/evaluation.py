"""`evaluate`: the greedy policy's returns, on the same episodes every time."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from functional_rl import tree
from functional_rl.envs.collector import finite_actions
from functional_rl.envs.environments import Environments
from functional_rl.envs.groups import Array
from functional_rl.errors import InputError, check_count
from functional_rl.tree import Tree
from functional_rl.types import TrainState

LONGEST_EPISODE = 200_000


def evaluate(act: Callable[[Tree, Tree], Tensor], state: Tree, envs: Environments, episodes: int) -> Array:
    """Return [P, episodes] undiscounted returns of a population's `act`, which may be jitted.

    The environments are seeded afresh. A member with a NaN action or weight gets NaN returns.
    """
    check_count("episodes", episodes)
    members, slots = envs.shape
    device = tree.leaves(state)[0].device
    returns = np.zeros((members, episodes))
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
    return returns
