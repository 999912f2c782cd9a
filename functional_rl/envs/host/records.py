"""`Records`: how each environment reached its present state, so that another can reach it too.

Pickling is no substitute: a MuJoCo environment comes back from it without its state. The records stay in
the main process, so they outlive a worker, and they hold whole steps only.
"""

import collections
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_rl import tree
from functional_rl.envs.host import streams
from functional_rl.envs.host.buffers import Array, Fields
from functional_rl.tree import Tree

LONGEST_RECORD = 100_000
Record = dict[str, Tree]
_TRIM_EVERY = 256


class Restart(NamedTuple):
    """The states of an environment's `np_random` and of its `Stream`, just before a reset."""

    generator: Tree = None
    stream: Any = None


class Records:
    """Keeps each environment's first seed, its generators at the last reset, and the actions since."""

    def __init__(self, arrays: Fields[Array], seeds: Sequence[int]) -> None:
        self._arrays, self._seeds, self._steps = arrays, seeds, 0
        self._restarts = [Restart()] * len(seeds)
        self._starts, self._rewards = np.zeros(len(seeds), np.int64), np.zeros(len(seeds))
        # The latest steps: all environments' actions, and which of them took theirs.
        self._log: collections.deque[tuple[Array, Array | None]] = collections.deque()
        # The actions that `retrace` took, which come before those in the log.
        self._retraced: dict[int, list[Any]] = {}

    def note(self, restarts: Mapping[int, Restart], wanted: Array | None) -> None:
        """After a step. `restarts` has an entry for each environment that was reset."""
        self._log.append((self._arrays.action.copy(), wanted))
        self._rewards += self._arrays.reward
        self._steps += 1
        for index, restart in restarts.items():
            self._starts[index], self._rewards[index], self._restarts[index] = self._steps, 0, restart
            self._retraced.pop(index, None)
        if not self._steps % _TRIM_EVERY:
            ages = self._steps - self._starts
            for _ in range(len(self._log) - ages[ages < LONGEST_RECORD].max(initial=0)):
                self._log.popleft()

    def all(self) -> list[Record]:
        """What `retrace` needs, as JSON values."""
        return [self._record(index) for index in range(len(self._seeds))]

    def _record(self, index: int) -> Record:
        age = self._steps - self._starts[index]
        steps = reversed(list(itertools.islice(reversed(self._log), age if age < LONGEST_RECORD else 0)))
        actions = [action[index].tolist() for action, wanted in steps if wanted is None or wanted[index]]
        shown = [leaf[index] for leaf in self._arrays.obs]
        generator, stream = self._restarts[index]
        return {
            "seed": self._seeds[index],
            "generator": tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, generator),
            **({} if stream is None else {"stream": streams.as_json(stream, self._seeds[index])}),
            "actions": self._retraced.get(index, []) + actions,
            "dtype": str(self._arrays.action.dtype),
            "checksum": checksum(shown, self._rewards[index]) if age < LONGEST_RECORD else None,
        }

    def continue_from(self, index: int, record: Record, rewards: float) -> None:
        stream = streams.from_json(record.get("stream", {}), self._seeds[index])
        self._restarts[index], self._retraced[index] = Restart(record["generator"], stream), record["actions"]
        self._rewards[index] = rewards


def checksum(obs: Tree, rewards: float) -> int:
    # Rewards can show state that observations hide, such as a wrapper's running statistics.
    return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in tree.leaves((obs, np.float64(rewards)))))


def generator_of(env: Any) -> np.random.BitGenerator:
    # An older environment may keep a RandomState here.
    source = env.np_random
    return source._bit_generator if isinstance(source, np.random.RandomState) else source.bit_generator
