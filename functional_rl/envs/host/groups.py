"""Some of a population's environments behind one interface, whatever their kind or autoreset mode."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import optree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from functional_rl import _migrate
from functional_rl._base.errors import InputError
from functional_rl.envs.host import global_generators, infos, streams
from functional_rl.envs.host.buffers import Array, Fields
from functional_rl.envs.host.infos import SUCCESS
from functional_rl.envs.host.records import Record, Restart, checksum, generator_of
from functional_rl.envs.host.signals import Signals
from functional_rl.envs.host.streams import NoStream, Stream
from functional_rl.tree import Tree

# For each environment that was reset in a step, the state that its generators had before.
Restarts = dict[int, Restart]
# Whether an environment reached its record, the record that now describes it, and its sum of rewards.
Retraced = tuple[bool, Record, float]
SMALL_SEEDS = 1 << 31
_WRAPPERS_SEED = 1 << 96


class Site(NamedTuple):
    """Where groups write: the flat buffers, an observation's structure, and what to keep of `info`."""

    # Tensors for a simulator of tensors, and otherwise NumPy's arrays.
    arrays: Fields[Any]
    structure: optree.PyTreeSpec
    keys: Sequence[str]
    is_recorded: bool
    signals: Signals

    def write(self, leaves: list[Array], where: Any, obs: Tree) -> None:
        try:
            values: list[Tree] = self.structure.flatten_up_to(obs)
        except ValueError as error:
            raise InputError(f"the environment's observation lacks its space's structure: {error}") from None
        # Copied at once, because an environment may reuse its buffer.
        for leaf, value in zip(leaves, values, strict=True):
            if np.shape(value) != leaf[where].shape:
                raise InputError(
                    f"the environment returned an observation of shape {np.shape(value)}, "
                    f"but its space says {leaf[where].shape}"
                )
            leaf[where] = value
            is_cast = leaf.dtype.kind != "f" and getattr(value, "dtype", None) != leaf.dtype
            if is_cast and not np.array_equal(leaf[where], value):
                raise InputError(
                    f"the environment returned an observation that its space's {leaf.dtype} cannot hold; "
                    "a wrapper that rescales observations must change the space too"
                )


class Group(Protocol):
    """The environments at the flat positions `span`. After an error, `at` is the one that it came from."""

    span: range
    at: int
    # Whether its steps run code that is not Gymnasium's, in this process.
    runs_users_code: bool

    def reset(self, seeds: Sequence[int]) -> None: ...

    def send(self, is_masked: bool) -> None:
        """Begin a step. If it `is_masked`, environments that are not `valid` may stay as they are."""

    def receive(self) -> Restarts: ...

    def close(self) -> None: ...


def small_seed(seed: int) -> int:
    return seed if seed < SMALL_SEEDS else zlib.crc32(str(seed).encode()) % SMALL_SEEDS


def seeded_reset(env: Any, seed: int) -> Tree:
    """Many simulators take no more than 32 bits."""
    try:
        return env.reset(seed=seed)[0]
    except (ValueError, OverflowError, TypeError, AssertionError, RuntimeError):
        if seed < SMALL_SEEDS:
            raise
    return env.reset(seed=small_seed(seed))[0]


def as_reward(reward: Any) -> float:
    # A reward worked out from the action is often an array of one number.
    try:
        return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the environment's reward must be one number, got {reward!r:.80}") from None


class PlainGroup:
    """Ordinary environments, stepped in turn and reset within the step that ends an episode."""

    def __init__(self, site: Site, span: range, envs: Sequence[gym.Env[Tree, Tree]]) -> None:
        self.span, self.at, self._site, self._envs = span, span.start, site, envs
        self._own = slice(span.start, span.stop)
        self._has_signals = bool(site.signals)
        [first, *_] = site.arrays.next_obs
        # An array of this shape and one of these dtypes needs no further check.
        self._shape = first.shape[1:] if site.structure.is_leaf() else None
        self._dtypes = (first.dtype, np.dtype(np.float64)) if first.dtype.kind == "f" else (first.dtype,)
        self._streams = dict(zip(span, map(streams.stream_for, envs), strict=True))
        self.runs_users_code = not all(isinstance(x, NoStream) for x in self._streams.values())
        self._each = [
            (index, env, first[index, ...], self._streams[index] if self.runs_users_code else None)
            for index, env in zip(span, envs, strict=True)
        ]

    def reset(self, seeds: Sequence[int]) -> None:
        for index, env, seed in zip(self.span, self._envs, seeds, strict=True):
            self.at = index
            self._streams[index].seed(seed)
            with self._streams[index]:
                self._site.write(self._site.arrays.obs, self.at, seeded_reset(env, seed))

    def send(self, is_masked: bool) -> None:
        self._is_masked = is_masked

    def receive(self) -> Restarts:
        site, shape, dtypes, restarts, index = self._site, self._shape, self._dtypes, {}, self.at
        arrays, rewards, ndarray = site.arrays, site.arrays.reward, np.ndarray
        has_signals = self._has_signals
        # A copy, because some environments clip or scale the action in place.
        work: Any = zip(self._each, arrays.action[self._own].copy(), strict=False)
        if self._is_masked:
            work = [job for job in work if arrays.valid[job[0][0]]]
        found = self.runs_users_code and global_generators.set_aside()
        try:
            for (index, env, row, stream), action in work:
                obs, reward, terminated, truncated, info = (
                    env.step(action) if stream is None else stream.step(env, action)
                )
                if type(obs) is ndarray and obs.shape == shape and obs.dtype in dtypes:
                    row[...] = obs
                else:
                    site.write(arrays.next_obs, index, obs)
                rewards[index] = reward if isinstance(reward, float) else as_reward(reward)
                if has_signals:
                    arrays.signals[index] = site.signals.of_step(info)
                if info and SUCCESS in info:
                    arrays.has_success[index] = True
                if terminated or truncated:
                    restarts[index] = self._restart(index, env, terminated, truncated, info)
        finally:
            self.at = index
            if found:
                global_generators.put_back(found)
        return restarts

    def _restart(self, index: int, env: Any, terminated: Any, truncated: Any, info: Tree) -> Restart:
        site, arrays, stream = self._site, self._site.arrays, self._streams[index]
        arrays.terminated[index], arrays.truncated[index] = bool(terminated), bool(truncated)
        arrays.restarted[index], arrays.infos[index] = True, infos.numbers(site.keys, info or {})
        before = Restart(generator_of(env).state, stream.position()) if site.is_recorded else Restart()
        with stream:
            obs = env.reset()[0]
        if type(obs) is np.ndarray and obs.shape == self._shape and obs.dtype in self._dtypes:
            arrays.fresh[0][index] = obs
        else:
            site.write(arrays.fresh, index, obs)
        return before

    def restart(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.at = index
            with self._streams[index]:
                self._site.write(self._site.arrays.obs, index, self._envs[index - self.span.start].reset()[0])

    def retrace(self, records: Sequence[Record]) -> list[Retraced]:
        """Play each record again. One that ends in another observation or sum of rewards starts anew."""
        found = []
        for index, env, record in zip(self.span, self._envs, records, strict=True):
            self.at = index
            found.append(self._retraced(env, self._streams[index], record))
        return found

    def _retraced(self, env: Any, stream: Stream, record: Record) -> Retraced:
        shown, rewards, ended, seed = self._site.arrays.obs, 0.0, False, record["seed"]
        stream.seed(seed)
        with stream:
            obs = seeded_reset(env, seed)
        stream.move_to(streams.from_json(record.get("stream", {}), seed))
        with stream:
            if record["generator"] is not None:
                generator_of(env).state = record["generator"]
                obs = env.reset()[0]
            for action in np.array(record["actions"], record["dtype"]):
                obs, reward, terminated, truncated, _ = env.step(action)
                rewards += as_reward(reward)
                ended = terminated or truncated
                if ended:
                    break
        self._site.write(shown, self.at, obs)
        forms = _migrate.checksummed_forms([leaf[self.at] for leaf in shown], obs)
        if not ended and record["checksum"] in (checksum(form, rewards) for form in forms):
            return True, record, rewards
        position = streams.as_json(stream.position(), seed)
        fresh = {"generator": generator_of(env).state, "stream": position, "actions": []}
        with stream:
            self._site.write(shown, self.at, env.reset()[0])
        return False, fresh, 0.0

    def close(self) -> None:
        for env in self._envs:
            env.close()


def autoreset_mode_of(env: Any) -> Any:
    # The attribute comes first: some versions share one metadata dict between vector environments.
    own = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    return own or getattr(env, "metadata", {}).get("autoreset_mode")


def takes_each_seed(env: Any) -> bool:
    """Whether a vector environment's `reset` takes a seed for each of its environments."""
    return isinstance(getattr(env, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv)


class VectorGroup:
    """A Gymnasium vector environment."""

    def __init__(self, site: Site, span: range, env: VectorEnv[Tree, Tree, Array]) -> None:
        self.span, self.at, self._site, self._env = span, span.start, site, env
        self._own = slice(span.start, span.stop)
        if (mode := autoreset_mode_of(env)) is None:
            raise InputError(f"{env} does not say when it resets; set metadata['autoreset_mode']")
        self._mode = AutoresetMode(mode)
        self._ended, self._stream = np.zeros(len(span), bool), streams.stream_for(env)
        self.has_filler = self._mode is AutoresetMode.NEXT_STEP
        self.may_lose_final_obs = self._mode is AutoresetMode.SAME_STEP
        self.runs_users_code = not isinstance(self._stream, NoStream)
        site.signals.keep_fractions_in(env)

    def reset(self, seeds: Sequence[int]) -> None:
        self._ended[:] = False
        streams.seed_each(getattr(self._env, "unwrapped", None), seeds)
        # Far from the seeds of the environments inside, whose numbers a wrapper must not repeat.
        self._stream.seed(seeds[0] + _WRAPPERS_SEED)
        with self._stream:
            if seeds[-1] - seeds[0] != len(seeds) - 1 and takes_each_seed(self._env):
                obs = self._env.reset(seed=list(map(small_seed, seeds)))[0]  # type: ignore[arg-type]
            else:
                obs = seeded_reset(self._env, seeds[0])
        self._site.write(self._site.arrays.obs, self._own, obs)

    def send(self, is_masked: bool) -> None:
        # Worker processes start now, so that all members' simulators run at once.
        self._result: Callable[[], Tree]
        actions, env = self._site.arrays.action[self._own].copy(), self._env
        if not is_masked:
            self._site.arrays.valid[self._own] = True
        if isinstance(env, AsyncVectorEnv):
            env.step_async(actions)
            self._result = env.step_wait
        else:
            self._result = lambda: env.step(actions)

    def receive(self) -> Restarts:
        site, out, own = self._site, self._site.arrays, self._own
        with self._stream:
            obs, out.reward[own], out.terminated[own], out.truncated[own], info = self._result()
        ended = out.terminated[own] | out.truncated[own]
        site.write(out.next_obs, own, obs)
        if site.signals.names:
            was_reset = ended & (self._mode is AutoresetMode.SAME_STEP)
            out.signals[own] = site.signals.of_vector(info, self.span, was_reset, self._ended)
        out.has_success[own.start] |= infos.mentions_success(info)
        if self.may_lose_final_obs:
            out.lost[own] = False
        for index in np.flatnonzero(ended).tolist():
            self._note_the_end(index, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            out.valid[own] &= ~self._ended
            ended, self._ended = self._ended, ended
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            with self._stream:
                obs = self._env.reset(options={"reset_mask": ended.copy()})[0]
        if ended.any():
            out.restarted[own] = ended
            site.write(out.fresh, own, obs)
        return dict.fromkeys((own.start + np.flatnonzero(ended)).tolist(), Restart())

    def _note_the_end(self, index: int, info: Tree) -> None:
        site, out, at = self._site, self._site.arrays, self.span.start + index
        if self._mode is not AutoresetMode.SAME_STEP:
            out.infos[at] = infos.numbers(site.keys, infos.of_one(info, index, site.keys))
            return
        out.infos[at] = infos.numbers(site.keys, infos.before_reset(info, index, site.keys))
        final = infos.final_obs(info, index)
        if final is not None:
            site.write(out.next_obs, at, final)
            return
        # After a true end, the last observation is never valued, so the one before it can stand in.
        out.lost[at] = not out.terminated[at]
        for last, shown in zip(out.next_obs, out.obs, strict=True):
            last[at] = shown[at]

    def close(self) -> None:
        close(self._env)


def close(env: Any) -> None:
    # After an interruption, a step's answers may be half read; waiting for all would never end.
    env.close(**{"timeout": 1} if isinstance(env.unwrapped, AsyncVectorEnv) else {})
