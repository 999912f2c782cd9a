"""`Recorder`: remembers how an environment reached its present state, so that another can reach it too.

Pickling is no substitute: a MuJoCo environment comes back from it without its state.
"""

import zlib
from typing import Any

import gymnasium as gym
import numpy as np

from functional_rl import tree

LONGEST_RECORD = 100_000
Record = dict[str, Any]


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the first seed, the generator's state at the latest reset, and the actions since."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._seed = seed
        self._generator = None if seed is not None else self._bits().state
        self._actions: list[Any] = []
        self._dtype, self._rewards = self.action_space.dtype, np.float64(0)
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: Any) -> Any:
        if len(self._actions) < LONGEST_RECORD:
            self._actions.append(action.tolist())
        result: Any = self.env.step(action)
        self._obs, self._dtype, self._rewards = result[0], action.dtype, self._rewards + result[1]
        return result

    def record(self) -> Record:
        """What `retrace` needs, as JSON values."""
        return {
            "seed": self._seed,
            "generator": tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, self._generator),
            "actions": self._actions,
            "dtype": str(self._dtype),
            "checksum": self._checksum(),
        }

    def retrace(self, records: list[Record]) -> tuple[bool, Any]:
        """Play the record with this environment's seed again, right after its first reset.

        Return whether that led to the recorded observation and sum of rewards. If not, the
        observation opens a new episode.
        """
        record = next(x for x in records if x["seed"] == self._seed)
        if record["generator"] is not None:
            self._bits().state = record["generator"]
            self.reset()
        actions = np.array(record["actions"], record["dtype"])
        ended = any(any(self.step(action)[2:4]) for action in actions)
        if not ended and len(actions) < LONGEST_RECORD and self._checksum() == record["checksum"]:
            return True, self._obs
        return False, self.reset()[0]

    def _bits(self) -> Any:
        # An older environment may keep a RandomState here.
        source: Any = self.np_random
        return source._bit_generator if isinstance(source, np.random.RandomState) else source.bit_generator

    def _checksum(self) -> int:
        # Rewards can show state that observations hide, such as a wrapper's running statistics.
        seen = tree.leaves((self._obs, self._rewards))
        return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in seen))
