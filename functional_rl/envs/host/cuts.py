"""`Cuts`: what becomes of an evaluation episode that does not end."""

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl.envs.host.buffers import Array

# Half an hour of an Atari game.
USUAL_CAP = 27_000
# The last steps before the cap, in which an episode shows whether it is stuck.
_WATCHED = 2000


class EndlessEpisodeError(InputError):
    """The return of an episode would depend on a cap that the user did not choose."""


class Cuts:
    """An episode is cut after `cap` steps, or just after a longer `limit` that its environment declares.

    A `cap` of 0 stands for the usual one, which cuts only an episode that is stuck: it came back to an
    observation, and gained nothing. `stuck` counts those for each member. If it `never_cuts`, it only raises.
    """

    def __init__(self, cap: int, limit: int, shape: tuple[int, int], never_cuts: bool) -> None:
        self._limit, self._is_chosen, self._never_cuts = limit, cap > 0 and not never_cuts, never_cuts
        self._cap = max(cap or USUAL_CAP, limit + 1 if limit else 0)
        # No episode needs a look before this step.
        self.first_step = max(1, self._cap - _WATCHED)
        self.stuck = np.zeros(shape[0], np.int64)
        self._came_back, self._return_then = np.zeros(shape, bool), np.zeros(shape)
        self._seen_then: Array | None = None

    def due(self, going: Array, length: Array, returns: Array, obs: Sequence[Tensor]) -> Array:
        """Which of the episodes that are still `going` to cut now. All but `obs` are [P, N]."""
        due: Array = going & (length >= self._cap)
        if not self._is_chosen and not self._never_cuts and (going & (length >= self.first_step)).any():
            self._watch(going, length, returns, obs)
        if not due.any():
            return due
        if not self._is_chosen:
            if (due & ~(self._came_back & (returns <= self._return_then))).any():
                raise EndlessEpisodeError(self._refusal())
            self.stuck += due.sum(1)
        warnings.warn(
            f"{self._cause()}, so an evaluation episode was cut at {self._cap:,} steps. A time limit saves "
            "that time, as in --wrappers TimeLimit max_episode_steps=500, and so does a lower eval_max_steps "
            "(--eval-max-steps)",
            stacklevel=1,
        )
        return due

    def _watch(self, going: Array, length: Array, returns: Array, obs: Sequence[Tensor]) -> None:
        seen = np.concatenate([x.numpy(force=True).reshape(*going.shape, -1) for x in obs], 2)
        if self._seen_then is None:
            self._seen_then = seen.copy()
        begins = going & (length == self.first_step)
        self._came_back |= going & (seen == self._seen_then).all(2)
        self._seen_then[begins], self._return_then[begins] = seen[begins], returns[begins]
        self._came_back[begins] = False

    def _cause(self) -> str:
        if self._limit:
            return f"the environment declares a time limit of {self._limit:,} steps but does not keep it"
        return "the environment has no time limit"

    def _refusal(self) -> str:
        start = f"{self._cause()}, and an evaluation episode passed {self._cap:,} steps"
        if self._never_cuts:
            return f"{start}; wrap the environment in gymnasium.wrappers.TimeLimit"
        return (
            f"{start}. Its return would depend on where it is cut; say where with eval_max_steps "
            "(--eval-max-steps), which resume and evaluate also take"
        )
