"""`Environments`: each member's own seeded environments, stepped as one batch."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import optree
import torch
from gymnasium.vector import VectorEnv

from functional_rl import tree
from functional_rl._garbage import rarely_collecting
from functional_rl._transfers import to_device
from functional_rl.envs import batched, groups, infos
from functional_rl.envs.batched import ArrayGroup, Batched, TensorGroup
from functional_rl.envs.buffers import Array, Buffers
from functional_rl.envs.checking import SAME_OBJECT
from functional_rl.envs.groups import Group, PlainGroup, Restarts, Site, VectorGroup
from functional_rl.envs.records import Record, Records
from functional_rl.envs.sources import EnvSource, make, resolved, time_limit
from functional_rl.envs.workers import WorkerGroup
from functional_rl.errors import InputError, check_count, check_limit
from functional_rl.spaces import Observations, actions_of
from functional_rl.tree import Tree

# Gymnasium seeds sub-environments s, s + 1, ..., so each stream gets a block of seeds to itself.
SEEDS_PER_STREAM = 1 << 16
_MOST_WORKERS = 4096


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


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space of one environment."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


class Environments:
    """`num_envs` environments for each of `seeds`, made from a Gymnasium id, a factory or a `Batched`.

    A factory may return a vector environment, which then sets `num_envs`. `workers` is a number of processes
    that share the environments, or True for one each. `evaluation` picks seeds that training never uses.
    `is_success` and the `info_keys` are kept from the end of each episode.
    """

    def __init__(
        self,
        env: EnvSource,
        seeds: Sequence[int],
        *,
        num_envs: int = 1,
        workers: bool | int = False,
        evaluation: bool = False,
        info_keys: Sequence[str] = (),
    ) -> None:
        check_count("num_envs", num_envs)
        check_count("the number of seeds", len(seeds))
        check_count("workers", int(workers), 0)
        for seed in seeds:
            check_count("a seed", seed, 0)
        self._streams = [(2 * int(seed) + evaluation) * SEEDS_PER_STREAM for seed in seeds]
        self._info_keys, self._logs_success = (
            list(dict.fromkeys([infos.SUCCESS, *info_keys])),
            infos.SUCCESS in info_keys,
        )
        self._groups: list[Group] = []
        # What was made, until a group has it.
        self._loose: dict[int, Any] = {}
        self._records: Records | None = None
        self._time_limit = 0
        self._is_recorded = self._has_filler = self._was_masked = self._may_have_flags = False
        # The group that a step is waiting for. Meanwhile the records still describe the last whole step.
        self._waiting_for: Group | None = None
        try:
            if isinstance(env := resolved(env), Batched):
                self._open_batched(env, num_envs, workers)
            else:
                with rarely_collecting():
                    self._open(env, num_envs, workers, evaluation)
            self._loose.clear()
        except BaseException:
            self.close()
            raise

    def _open(self, env: EnvSource, num_envs: int, workers: bool | int, evaluation: bool) -> None:
        first = self._make(env)
        self._time_limit = time_limit(first)
        self._is_recorded = not isinstance(first, VectorEnv) and not evaluation
        self._set_up(spaces_of(first), first.num_envs if isinstance(first, VectorEnv) else num_envs, None)
        site, (members, each) = self._site(), self.shape
        if isinstance(first, VectorEnv):
            made: list[Any] = [first, *(self._make(env) for _ in range(members - 1))]
            vectors = [VectorGroup(site, range(i * each, (i + 1) * each), x) for i, x in enumerate(made)]
            self._groups, self._has_filler = list(vectors), any(x.has_filler for x in vectors)
        elif workers:
            groups.close(self._loose.popitem()[1])
            count = members * each if workers is True else min(workers, members * each)
            check_limit("the number of worker processes", count, _MOST_WORKERS)
            for i in range(count):
                span = range(i * members * each // count, (i + 1) * members * each // count)
                self._groups.append(WorkerGroup(site, span, functools.partial(self._make, env), i, count))
            for group in self._groups:
                group.wait_until_ready()  # type: ignore[attr-defined]
        else:
            made = [first, *(self._make(env) for _ in range(members * each - 1))]
            self._groups = [PlainGroup(site, range(len(made)), made)]

    def _open_batched(self, env: Batched, num_envs: int, workers: bool | int) -> None:
        if workers:
            raise InputError("a batched simulator steps its environments itself, so it takes no workers")
        self._check_size(num_envs)
        self._time_limit = time_limit(env)
        seeds = [groups.small_seed(first + i) for first in self._streams for i in range(num_envs)]
        simulator = self._loose[0] = env.make(seeds)
        if (count := getattr(simulator, "num_envs", len(seeds))) != len(seeds):
            raise InputError(f"the simulator was made for {len(seeds)} seeds, but has {count} environments")
        self._set_up(
            (env.observation_space, env.action_space), num_envs, device := batched.device_of(simulator)
        )
        if device is None:
            self._groups = [group := ArrayGroup(self._site(), range(len(seeds)), simulator)]
            self._has_filler = group.has_filler
        elif len(self._info_keys) > 1 or self._logs_success:
            raise InputError(
                "info_keys would make every step wait for a simulator of tensors; leave them out"
            )
        else:
            flat = tree.map(lambda x: x.flatten(0, 1), self._buffers.tensors)
            self._groups = [own := TensorGroup(flat, self._structure, simulator, env.make)]
            self._has_filler = own.has_filler

    def _set_up(self, spaces: Any, num_envs: int, device: torch.device | None) -> None:
        self._check_size(num_envs)
        self.observation_space, self.action_space = spaces
        self.shape = (len(self._streams), num_envs)
        self._structure = optree.tree_structure(Observations(spaces[0]).map(lambda space: space))
        actions_of(spaces[1])
        self._buffers = Buffers(self.shape, spaces, len(self._info_keys), device or torch.device("cpu"))
        self._arrays = None if device else self._buffers.flat_arrays()

    @staticmethod
    def _check_size(num_envs: int) -> None:
        if num_envs > SEEDS_PER_STREAM:
            raise InputError(f"a member can have at most {SEEDS_PER_STREAM:,} environments, got {num_envs:,}")

    def _site(self) -> Site:
        assert self._arrays
        spaces = tree.leaves(Observations(self.observation_space).map(lambda space: space))
        return Site(self._arrays, self._structure, self._info_keys, self._is_recorded, spaces)

    def _make(self, source: EnvSource) -> Any:
        env = make(source)
        if id(env.unwrapped) in self._loose:
            raise InputError(SAME_OBJECT)
        self._loose[id(env.unwrapped)] = env
        return env

    def reset(self) -> list[Array]:
        """Seed and reset every environment. Return the observations' leaves."""
        self._reset()
        return list(_copied(self._buffers.tensors.obs))

    def _reset(self, offset: int = 0) -> None:
        seeds = [first + offset + index for first in self._streams for index in range(self.shape[1])]
        with rarely_collecting():
            for group in self._each_group():
                group.reset(seeds[group.span.start : group.span.stop])
        self._buffers.tensors.started.fill_(True)
        self._may_have_flags = True
        self._records = Records(self._arrays, seeds) if self._arrays and self._is_recorded else None

    def _each_group(self) -> Iterator[Any]:
        for group in self._groups:
            self._waiting_for = group
            yield group
        self._waiting_for = None

    def step(self, actions: Array, wanted: Array | None = None) -> Outcome:
        """Take actions of shape [P, N, ...]. Environments that are not `wanted` may stay as they are."""
        if actions.shape != (shape := (*self.shape, *(self.action_space.shape or ()))):
            raise InputError(f"actions must have shape {list(shape)}, got {list(actions.shape)}")
        out = self._buffers.tensors
        if actions.dtype.kind == "f" and not out.action.is_floating_point():
            raise InputError(f"actions in {self.action_space} must be whole numbers, got {actions.dtype}")
        out.action.copy_(torch.from_numpy(actions.copy()))
        self._advance(wanted)
        return Outcome(
            *_copied(
                (out.obs, out.next_obs, out.reward, out.terminated, out.truncated, out.valid, out.started)
            )
        )

    def _advance(self, wanted: Array | None = None) -> Restarts:
        """Take the actions in the buffers, and leave the outcome there. A run's step calls only this."""
        out, restarts, is_masked = self._arrays, {}, wanted is not None
        if out is not None:
            if had_flags := self._may_have_flags:
                for flags in (out.terminated, out.truncated, out.restarted):
                    flags.fill(False)
            self._may_have_flags = True
            if is_masked or self._was_masked:
                wanted = None if wanted is None else wanted.flatten()
                out.valid[:], out.reward[:] = True if wanted is None else wanted, 0
                self._was_masked = is_masked
        for group in self._groups:
            self._waiting_for = group
            group.send(is_masked)
        for group in self._groups:
            self._waiting_for = group
            restarts.update(group.receive())
        self._waiting_for = None
        if out is not None:
            for obs, next_obs, fresh in zip(out.obs, out.next_obs, out.fresh, strict=False):
                # A vector environment steps the others too.
                if is_masked and not isinstance(self._groups[0], VectorGroup):
                    obs[wanted] = next_obs[wanted]
                else:
                    obs[...] = next_obs
                for index in restarts:
                    obs[index] = fresh[index]
            if had_flags or restarts:
                out.started[:] = out.restarted
            self._may_have_flags = bool(restarts)
        if self._records:
            self._records.note(restarts, wanted)
        return restarts

    def _restart(self, which: Array) -> bool:
        """End these episodes early, if that can be done without the others."""
        if not isinstance(group := self._groups[0], PlainGroup):
            return False
        self._waiting_for = group
        group.restart(np.flatnonzero(which).tolist())
        self._waiting_for, self._may_have_flags = None, True
        self._buffers.tensors.started.logical_or_(torch.from_numpy(which))
        return True

    def _has_infos(self) -> bool:
        out = self._arrays
        return out is not None and (
            self._logs_success or len(self._info_keys) > 1 or bool(out.has_success.any())
        )

    def _ended_infos(self) -> Array:
        """The info keys, [P, N, keys], of the episodes that the last step ended, and otherwise NaN."""
        if (out := self._arrays) is None:
            return np.full((*self.shape, 1), np.nan)
        return np.where((out.terminated | out.truncated)[:, None], out.infos, np.nan).reshape(*self.shape, -1)

    def _info_columns(self, totals: Array) -> dict[str, list[Any]]:
        has_success = self._logs_success or (self._arrays is not None and self._arrays.has_success.any())
        return infos.columns(self._info_keys, bool(has_success), *totals)

    def records(self) -> list[list[Record]] | None:
        """How each environment reached its state. Only ordinary environments keep a record."""
        flat, each = self._records and self._records.all(), self.shape[1]
        return [flat[start : start + each] for start in range(0, len(flat), each)] if flat else None

    def retrace(self, records: list[list[Record]] | None, steps: int) -> tuple[list[Array], Array]:
        """Follow `records` after a reset. Return the observations, and which episodes had to start anew."""
        lost = np.ones(self.shape, bool)
        if records is None or self._records is None:
            self._reset(steps * self.shape[1] % (SEEDS_PER_STREAM - self.shape[1] + 1))
        else:
            flat = list(itertools.chain(*records))
            for group in self._each_group():
                own = group.retrace(flat[group.span.start : group.span.stop])
                for index, (is_restored, record, rewards) in zip(group.span, own, strict=True):
                    lost.flat[index] = not is_restored
                    self._records.continue_from(index, record, rewards)
        return _copied(self._buffers.tensors.obs), lost

    def as_tree(self, leaves: list[Array], device: torch.device) -> Tree:
        """Observation leaves as a tree of tensors."""
        return self._send(leaves, [], device)[0]

    def _send(self, leaves: list[Array], others: list[Array], device: torch.device) -> list[Tree]:
        """The observation's tree, and then the other arrays, all in one transfer."""
        tensors = to_device([*leaves, *others], device)
        return [self._structure.unflatten(tensors[: len(leaves)]), *tensors[len(leaves) :]]

    def close(self) -> None:
        """Close every environment and stop its workers."""
        made, loose, self._groups, self._loose = self._groups, self._loose, [], {}
        with contextlib.ExitStack() as stack:
            for env in loose.values():
                stack.callback(groups.close if isinstance(env, VectorEnv) else _close_if_it_can, env)
            for group in made:
                stack.callback(group.close)
                if isinstance(group, WorkerGroup):
                    group.hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_if_it_can(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()


def _copied(tensors: Tree) -> Any:
    return tree.map(lambda x: x.numpy(force=True).copy(), tensors)
