"""`Batched`: one simulator that steps the environments of all members, such as EnvPool or one on a GPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optree
import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from torch import Tensor

from functional_rl.envs.buffers import Fields
from functional_rl.envs.groups import (
    Restarts,
    VectorGroup,
    autoreset_mode_of,
    small_seed,
    warn_unless_distinct,
)
from functional_rl.errors import InputError
from functional_rl.pure.acting import where

ENVPOOL = "envpool/"
_FINAL = ("final_obs", "final_observation")


@dataclass(frozen=True)
class Batched:
    """`make(seeds)` returns one simulator with an environment for each seed. The spaces are of one of them.

    The simulator is a Gymnasium vector environment or, if it has a `device`, takes and returns tensors
    there. One that cannot exist twice in a process needs `evaluates=False`: a run then logs only the returns
    of its training episodes.
    """

    make: Callable[..., Any]
    observation_space: Space[Any]
    action_space: Space[Any]
    evaluates: bool = True


def envpool(name: str, **kwargs: Any) -> Batched:
    if importlib.util.find_spec("envpool") is None:
        raise InputError(f"{ENVPOOL}{name} needs the envpool extra: pip install '.[envpool]'")
    import envpool

    for taken in sorted(kwargs.keys() & {"num_envs", "batch_size", "seed", "env_seed"}):
        raise InputError(f"a run sets EnvPool's {taken} itself")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            spec = envpool.make_spec(name, **kwargs)
            spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
    except (AssertionError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"cannot make the environment {ENVPOOL}{name}: {error!s:.200}") from error
    make: Any = functools.partial(_Pool, functools.partial(envpool.make_gymnasium, name, **kwargs))
    make.pool_config = spec.config._asdict()
    make.stack = getattr(spec.config, "stack_num", 1)
    return Batched(make, *spaces)


class _Pool:
    """EnvPool takes its seeds only when it is made, so each reset makes it anew."""

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, make: Callable[..., Any], seeds: Sequence[int]) -> None:
        self._make, self.num_envs, self.unwrapped = make, len(seeds), self
        self._pool: Any = None

    def reset(self, seeds: Sequence[int]) -> Any:
        self.close()
        self._pool = self._make(num_envs=len(seeds), seed=list(seeds))
        self.step = self._pool.step
        return self._pool.reset()[0]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


class ArrayGroup(VectorGroup):
    """A batched simulator that takes NumPy arrays."""

    def reset(self, seeds: Sequence[int]) -> None:
        if not isinstance(pool := self._env, _Pool):
            return super().reset(seeds)
        self._ended[:] = False
        self._site.write(self._site.arrays.obs, self._own, pool.reset(list(map(small_seed, seeds))))


def device_of(simulator: Any) -> torch.device | None:
    """Where its tensors are, or None if it takes NumPy arrays."""
    device = getattr(simulator, "device", None) or getattr(
        getattr(simulator, "unwrapped", None), "device", None
    )
    return None if device is None else torch.empty(0, device=device).device


class TensorGroup:
    """A batched simulator of tensors, which resets within the step unless it says otherwise.

    Nothing here waits for its device.
    """

    at = 0

    def __init__(
        self, tensors: Fields, structure: optree.PyTreeSpec, simulator: Any, remake: Callable[[Any], Any]
    ) -> None:
        self._out, self._structure, self._simulator, self._remake = tensors, structure, simulator, remake
        self.span, self._is_new = range(len(tensors.reward)), True
        mode = AutoresetMode(autoreset_mode_of(simulator) or AutoresetMode.SAME_STEP)
        if mode is AutoresetMode.DISABLED:
            raise InputError("a simulator of tensors must reset its own environments")
        self.has_filler = mode is AutoresetMode.NEXT_STEP

    def reset(self, seeds: Sequence[int]) -> None:
        seeds = list(map(small_seed, seeds))
        if not hasattr(self._simulator, "get_observations"):
            warn_unless_distinct(seeds)
            obs = self._simulator.reset(seed=seeds[0])[0]
        else:
            # The contract of rsl_rl has no reset.
            if not self._is_new:
                self.close()
                self._simulator = self._remake(seeds)
            obs = self._simulator.get_observations()
        self._is_new = False
        self._out.terminated.zero_()
        self._out.truncated.zero_()
        for leaf, value in zip(self._out.obs, self._leaves(obs), strict=True):
            leaf.copy_(value)

    def send(self, is_masked: bool) -> None:
        pass

    @torch.no_grad()
    def receive(self) -> Restarts:
        out = self._out
        if self.has_filler:
            torch.logical_or(out.terminated, out.truncated, out=out.started)
            torch.logical_not(out.started, out=out.valid)
        obs, reward, *flags, info = self._simulator.step(out.action.clone())
        if len(flags) == 1:
            cut = info.get("time_outs", torch.zeros_like(flags[0])).bool() & flags[0].bool()
            flags = [flags[0].bool() & ~cut, cut]
        for name, value in zip(("reward", "terminated", "truncated"), (reward, *flags), strict=True):
            if value.numel() != len(self.span):
                raise InputError(
                    f"the simulator's {name} must have shape [{len(self.span)}], got {list(value.shape)}"
                )
            getattr(out, name).copy_(value.reshape(-1))
        if self.has_filler:
            for shown, last, value in zip(out.obs, out.next_obs, self._leaves(obs), strict=True):
                shown.copy_(last.copy_(value))
            return {}
        torch.logical_or(out.terminated, out.truncated, out=out.started)
        # A simulator that loses the last observation leaves the one before it as the nearest.
        final = next((self._leaves(info[name]) for name in _FINAL if info.get(name) is not None), out.obs)
        for shown, last, ending, value in zip(out.obs, out.next_obs, final, self._leaves(obs), strict=True):
            last.copy_(where(out.started, ending, value))
            shown.copy_(value)
        return {}

    def _leaves(self, obs: Any) -> list[Tensor]:
        try:
            leaves: list[Any] = self._structure.flatten_up_to(_as_dicts(obs))
        except ValueError as error:
            raise InputError(f"the simulator's observation lacks its space's structure: {error}") from None
        for leaf, like in zip(leaves, self._out.obs, strict=True):
            got = (
                f"{leaf.dtype} {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            )
            fits = isinstance(leaf, Tensor) and leaf.shape == like.shape
            if not fits or leaf.is_floating_point() > like.is_floating_point():
                raise InputError(
                    f"the simulator's observation must be {like.dtype} {list(like.shape)}, got {got}"
                )
        return leaves

    def close(self) -> None:
        if hasattr(self._simulator, "close"):
            self._simulator.close()


def _as_dicts(obs: Any) -> Any:
    """A TensorDict is a mapping, but no tree."""
    return {name: _as_dicts(x) for name, x in obs.items()} if isinstance(obs, Mapping) else obs
