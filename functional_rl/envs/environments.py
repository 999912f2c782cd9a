"""`Environments`: each member's own seeded environments, stepped as one batch."""

from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
import optree
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from functional_rl._transfers import to_device
from functional_rl.envs.groups import Array, Outcome, PlainGroup, VectorGroup
from functional_rl.envs.infos import Infos
from functional_rl.envs.recorder import Record, Recorder
from functional_rl.envs.sources import EnvSource, make
from functional_rl.errors import InputError, check_count
from functional_rl.spaces import Observations
from functional_rl.tree import Tree

# Gymnasium seeds sub-environments s, s + 1, ..., so each stream gets a block of seeds to itself.
_SEEDS_PER_STREAM = 1 << 16


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space of one environment."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


class Environments:
    """`num_envs` environments for each of `seeds`, made from a Gymnasium id or a factory.

    A factory may return a vector environment, which then sets `num_envs`. `workers` puts each
    environment in its own process. `evaluation` picks seeds that training never uses. `infos` keeps
    `is_success` and the `info_keys` from the end of each episode.
    """

    def __init__(
        self,
        env: EnvSource,
        seeds: Sequence[int],
        *,
        num_envs: int = 1,
        workers: bool = False,
        evaluation: bool = False,
        info_keys: Sequence[str] = (),
    ) -> None:
        check_count("num_envs", num_envs)
        check_count("the number of seeds", len(seeds))
        for seed in seeds:
            check_count("a seed", seed, 0)
        self._seeds = [(2 * int(seed) + evaluation) * _SEEDS_PER_STREAM for seed in seeds]
        self._open: list[Any] = []
        try:
            first = self._make(env)
            self.observation_space, self.action_space = spaces_of(first)
            self._leaf_spaces: list[Any]
            self._leaf_spaces, self._structure = optree.tree_flatten(
                Observations(self.observation_space).map(lambda space: space)
            )
            if isinstance(first, VectorEnv):
                made = [first, *(self._make(env) for _ in seeds[1:])]
            elif workers:
                # Resetting apart from the step keeps the last observation, even in a reused buffer.
                factories = [lambda: Recorder(make(env))] * num_envs
                # Forked workers inherit the handlers that let a run outlive Ctrl-C until its checkpoint.
                options: dict[str, Any] = {"autoreset_mode": AutoresetMode.DISABLED, "context": "fork"}
                made = [self._make(lambda: AsyncVectorEnv(factories, **options)) for _ in seeds]
            else:
                flat = [first, *(self._make(env) for _ in range(len(seeds) * num_envs - 1))]
                flat = flat if evaluation else [Recorder(x) for x in flat]
                made = [flat[start : start + num_envs] for start in range(0, len(flat), num_envs)]
            self.shape = (len(seeds), first.num_envs if isinstance(first, VectorEnv) else num_envs)
            self.infos = Infos(info_keys, self.shape)
            self.groups = [
                (PlainGroup if isinstance(x, list) else VectorGroup)(member, self._structure, x)  # type: ignore[arg-type]
                for member, x in enumerate(made)
            ]
            self._recorded = not isinstance(first, VectorEnv) and not evaluation
            if self.shape[1] > _SEEDS_PER_STREAM:
                raise InputError(f"a member can have at most {_SEEDS_PER_STREAM} environments")
        except BaseException:
            self.close()
            raise

    def _make(self, source: EnvSource) -> Any:
        env = make(source)
        if any(env.unwrapped is other.unwrapped for other in self._open):
            raise InputError(
                "the factory returned the same environment twice; it must make a new one at each call"
            )
        self._open.append(env)
        return env

    def reset(self) -> list[Array]:
        """Seed and reset every environment. Return the observations' leaves."""
        obs = self._blank_obs()
        for group, seed in zip(self.groups, self._seeds, strict=True):
            group.reset(seed, obs)
        return obs

    def step(self, actions: Array, wanted: Array | None = None) -> Outcome:
        """Take actions of shape [P, N, ...]. Environments that are not `wanted` may stay as they are."""
        if actions.shape != (shape := (*self.shape, *(self.action_space.shape or ()))):
            raise InputError(f"actions must have shape {list(shape)}, got {list(actions.shape)}")
        flags = np.zeros((3, *self.shape), bool)
        valid = np.ones(self.shape, bool) if wanted is None else wanted.copy()
        out = Outcome(
            self._blank_obs(), self._blank_obs(), np.zeros(self.shape), flags[0], flags[1], valid, flags[2]
        )
        # A copy, because some environments clip or scale the action in place.
        for group, own in zip(self.groups, actions.copy(), strict=True):
            group.send(own)
        for group in self.groups:
            group.receive(out, self.infos)
        going = ~out.started
        for obs, next_obs in zip(out.obs, out.next_obs, strict=True):
            obs[going] = next_obs[going]
        return out

    def records(self) -> list[list[Record]] | None:
        """How each environment reached its state. A factory's own vector environment keeps no record."""
        return [group.call("record") for group in self.groups] if self._recorded else None

    def retrace(self, records: list[list[Record]] | None, steps: int) -> tuple[list[Array], Array]:
        """Follow `records` after a reset. Return the observations, and which episodes had to start anew."""
        obs, lost = self._blank_obs(), np.ones(self.shape, bool)
        for member, (group, seed) in enumerate(zip(self.groups, self._seeds, strict=True)):
            if records is None:
                group.reset(seed + steps * self.shape[1] % (_SEEDS_PER_STREAM - self.shape[1] + 1), obs)
                continue
            for index, (restored, own) in enumerate(group.call("retrace", records[member])):
                group.write(obs, index, own)
                lost[member, index] = not restored
        return obs, lost

    def as_tree(self, leaves: list[Array], device: torch.device) -> Tree:
        """Observation leaves as a tree of tensors."""
        return self._send(leaves, [], device)[0]

    def _send(self, leaves: list[Array], others: list[Array], device: torch.device) -> list[Tree]:
        """The observation's tree, and then the other arrays, all in one transfer."""
        tensors = to_device([*leaves, *others], device)
        return [self._structure.unflatten(tensors[: len(leaves)]), *tensors[len(leaves) :]]

    def _blank_obs(self) -> list[Array]:
        return [np.zeros((*self.shape, *s.shape), _stored_dtype(s.dtype)) for s in self._leaf_spaces]

    def close(self) -> None:
        """Close every environment and stop its workers."""
        while self._open:
            env = self._open.pop()
            # After an interruption, a step's answers may be half read; waiting for all would never end.
            env.close(**{"timeout": 1} if isinstance(env.unwrapped, AsyncVectorEnv) else {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _stored_dtype(dtype: np.dtype[Any]) -> Any:
    # torch cannot index the wider unsigned types.
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.int64
    return np.float32 if dtype.kind == "f" else dtype
