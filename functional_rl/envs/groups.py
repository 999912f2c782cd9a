"""One member's environments behind one interface, whatever their kind or autoreset mode."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import optree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from numpy.typing import NDArray

from functional_rl.envs.infos import SUCCESS, Infos
from functional_rl.errors import InputError

Array = NDArray[Any]


class Outcome(NamedTuple):
    """What one step did to P x N environments. Observations are lists of leaves, [P, N, ...].

    `next_obs` ends the step, and `obs` starts the next; they differ after a reset. `valid` is false
    on a filler step, and `started` is true where `obs` opens an episode.
    """

    obs: list[Array]
    next_obs: list[Array]
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    started: Array


class _Group:
    def __init__(self, member: int, structure: optree.PyTreeSpec) -> None:
        self.member = member
        self._structure = structure

    def write(self, leaves: list[Array], where: Any, obs: Any) -> None:
        try:
            values: list[Any] = self._structure.flatten_up_to(obs)
        except ValueError as error:
            raise InputError(f"the environment's observation lacks its space's structure: {error}") from None
        # Copied at once, because an environment may reuse its buffer.
        for leaf, value in zip(leaves, values, strict=True):
            if np.shape(value) != leaf[self.member, where].shape:
                raise InputError(
                    f"the environment returned an observation of shape {np.shape(value)}, "
                    f"but its space says {leaf[self.member, where].shape}"
                )
            leaf[self.member, where] = value
            is_cast = leaf.dtype.kind != "f" and getattr(value, "dtype", None) != leaf.dtype
            if is_cast and not np.array_equal(leaf[self.member, where], value):
                raise InputError(
                    f"the environment returned an observation that its space's {leaf.dtype} cannot hold; "
                    "a wrapper that rescales observations must change the space too"
                )


class PlainGroup(_Group):
    """Ordinary environments, stepped in turn and reset within the step that ends an episode."""

    def __init__(self, member: int, structure: optree.PyTreeSpec, envs: Sequence[gym.Env[Any, Any]]) -> None:
        super().__init__(member, structure)
        self.envs = envs

    def reset(self, seed: int, obs: list[Array]) -> None:
        for index, env in enumerate(self.envs):
            self.write(obs, index, env.reset(seed=seed + index)[0])

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(env, method)(*args) for env in self.envs]

    def send(self, actions: Array) -> None:
        self._actions = actions

    def receive(self, out: Outcome, infos: Infos) -> None:
        for index, env in enumerate(self.envs):
            at = self.member, index
            if not out.valid[at]:
                continue
            obs, reward, terminated, truncated, info = env.step(self._actions[index])
            if info and SUCCESS in info:
                infos.has_success = True
            # A reward worked out from the action is often an array of one number.
            out.reward[at] = np.asarray(reward).item()
            self.write(out.next_obs, index, obs)
            if terminated or truncated:
                infos.note(at, info or {})
                out.terminated[at], out.truncated[at], out.started[at] = terminated, truncated, True
                self.write(out.obs, index, env.reset()[0])


class VectorGroup(_Group):
    """A Gymnasium vector environment."""

    def __init__(self, member: int, structure: optree.PyTreeSpec, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(member, structure)
        self.env = env
        # The attribute comes first: some versions share one metadata dict between vector environments.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise InputError(f"{env} does not say when it resets; set metadata['autoreset_mode']")
        self._mode = AutoresetMode(mode)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, seed: int, obs: list[Array]) -> None:
        self._ended[:] = False
        self.write(obs, slice(None), self.env.reset(seed=seed)[0])

    def call(self, method: str, *args: Any) -> list[Any]:
        assert isinstance(self.env, AsyncVectorEnv)
        return list(self.env.call(method, *args))

    def send(self, actions: Array) -> None:
        # Worker processes start now, so that all members' simulators run at once.
        self._result: Callable[[], Any]
        if isinstance(self.env, AsyncVectorEnv):
            self.env.step_async(actions)
            self._result = self.env.step_wait
        else:
            self._result = lambda: self.env.step(actions)

    def receive(self, out: Outcome, infos: Infos) -> None:
        member = self.member
        obs, out.reward[member], out.terminated[member], out.truncated[member], info = self._result()
        ended = out.terminated[member] | out.truncated[member]
        self.write(out.next_obs, slice(None), obs)
        last = info.get("final_info", {}) if self._mode is AutoresetMode.SAME_STEP else info
        infos.has_success |= SUCCESS in info or SUCCESS in last
        infos.note_batch(member, ended, last)
        if self._mode is AutoresetMode.NEXT_STEP:
            out.valid[member] &= ~self._ended
            out.started[member], self._ended = self._ended, ended
        else:
            out.started[member] = ended
        if self._mode is AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended):
                self.write(out.next_obs, index, info["final_obs"][index])
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            obs = self.env.reset(options={"reset_mask": ended.copy()})[0]
        self.write(out.obs, slice(None), obs)
