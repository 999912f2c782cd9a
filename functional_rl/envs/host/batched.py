"""`Batched`: one simulator that steps the environments of all members, such as EnvPool or one on a GPU."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.envs.host import infos, streams
from functional_rl.envs.host.buffers import Fields
from functional_rl.envs.host.groups import (
    Restarts,
    Site,
    VectorGroup,
    autoreset_mode_of,
    small_seed,
    takes_each_seed,
)
from functional_rl.envs.outside import DiscreteParts
from functional_rl.training.acting import where
from functional_rl.tree import Tree

ENVPOOL = "envpool/"


@dataclass(frozen=True)
class Batched:
    """One simulator that steps the environments of all members, such as EnvPool or one on a GPU.

    Attributes:
        make: `make(seeds)` returns one simulator with an environment for each seed. That is a Gymnasium
            vector environment or, if it has a `device`, takes and returns tensors there.
        observation_space: The observation space of one of those environments.
        action_space: The action space of one of them.
        evaluates: Whether a run may make another simulator to evaluate on. One that cannot exist twice in a
            process needs False, and a run then logs only the returns of its training episodes.
    """

    make: Callable[..., Any]
    observation_space: Space[object]
    action_space: Space[object]
    evaluates: bool = True


def envpool(name: str, **kwargs: object) -> Batched:
    if importlib.util.find_spec("envpool") is None:
        raise InputError(f"{ENVPOOL}{name} needs the envpool extra: pip install envpool")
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

    def reset(self, seeds: Sequence[int]) -> Tree:
        self.close()
        self._pool = self._make(num_envs=len(seeds), seed=list(seeds))
        self.step = self._pool.step
        return self._pool.reset()[0]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


class ArrayGroup(VectorGroup):
    """A batched simulator that takes NumPy arrays."""

    def __init__(self, site: Site, span: range, env: Any) -> None:
        super().__init__(site, span, env)
        if isinstance(env, _Pool):
            self._stream, self.runs_users_code = streams.NoStream(), False

    def reset(self, seeds: Sequence[int]) -> None:
        if not isinstance(pool := self._env, _Pool):
            return super().reset(seeds)
        self._ended[:] = False
        self._site.write(self._site.arrays.obs, self._own, pool.reset(list(map(small_seed, seeds))))


def takes_one_seed(simulator: object) -> bool:
    """Whether one seed decides the episodes of all its environments."""
    return not (
        isinstance(simulator, _Pool) or takes_each_seed(simulator) or hasattr(simulator, "get_observations")
    )


def device_of(simulator: object) -> torch.device | None:
    """Where its tensors are, or None if it takes NumPy arrays."""
    device = getattr(simulator, "device", None) or getattr(
        getattr(simulator, "unwrapped", None), "device", None
    )
    return None if device is None else torch.empty(0, device=device).device


class TensorGroup:
    """A batched simulator of tensors, which resets within the step unless it says otherwise.

    Nothing here waits for its device, unless observations have discrete parts to check, or there are
    signals.
    """

    runs_users_code = True

    def __init__(
        self, site: Site, span: range, simulator: Any, remake: Callable[[Any], Any], parts: DiscreteParts
    ) -> None:
        """The site's arrays are tensors."""
        self.span, self.at, self._simulator, self._remake = span, span.start, simulator, remake
        self._out: Fields[Tensor] = tree.map(lambda x: x[span.start : span.stop], site.arrays)
        self._structure, self._keys, self._parts = site.structure, site.keys, parts
        self._is_new, self.has_success, self._signals = True, False, site.signals
        device = self._out.reward.device
        self._stream = streams.DeviceStream(device) if device.type == "cuda" else streams.Stream()
        mode = AutoresetMode(autoreset_mode_of(simulator) or AutoresetMode.SAME_STEP)
        if mode is AutoresetMode.DISABLED:
            raise InputError("a simulator of tensors must reset its own environments")
        self.has_filler = mode is AutoresetMode.NEXT_STEP
        self.may_lose_final_obs = not self.has_filler

    def reset(self, seeds: Sequence[int]) -> None:
        seeds = list(map(small_seed, seeds))
        if hasattr(self._simulator, "get_observations") and not self._is_new:
            # The contract of rsl_rl has no reset.
            self.close()
            with streams.constructing(seeds[0]):
                self._simulator = self._remake(seeds)
        self._stream.seed(seeds[0])
        with self._stream:
            if hasattr(self._simulator, "get_observations"):
                obs = self._simulator.get_observations()
            else:
                obs = self._simulator.reset(seed=seeds[0])[0]
        self._is_new = False
        self._out.terminated.zero_()
        self._out.truncated.zero_()
        for leaf, value in zip(self._out.obs, self._leaves(obs), strict=True):
            leaf.copy_(value)
        self._check_parts(self._out.obs)

    def send(self, is_masked: bool) -> None:
        pass

    @torch.no_grad()
    def receive(self) -> Restarts:
        out = self._out
        if self.has_filler:
            torch.logical_or(out.terminated, out.truncated, out=out.started)
            torch.logical_not(out.started, out=out.valid)
        with self._stream:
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
        has_final = not self.has_filler and isinstance(info, Mapping)
        self._note_infos(info.get(infos.FINAL_INFO, info) if has_final else info)
        if self._signals.names:
            self._note_signals(info)
        if self.has_filler:
            for shown, last, value in zip(out.obs, out.next_obs, self._leaves(obs), strict=True):
                shown.copy_(last.copy_(value))
        else:
            self._note_observations(self._leaves(obs), info if isinstance(info, Mapping) else {})
        self._check_parts(out.next_obs, out.obs)
        return {}

    def _note_signals(self, info: object) -> None:
        out = self._out
        ended, valid = torch.stack([out.terminated | out.truncated, out.valid]).numpy(force=True)
        found = self._signals.of_vector(info, self.span, ended & (not self.has_filler), ~valid)
        out.signals.copy_(torch.from_numpy(found))

    def _note_observations(self, leaves: list[Tensor], info: Mapping[str, Tree]) -> None:
        out = self._out
        torch.logical_or(out.terminated, out.truncated, out=out.started)
        name = next((name for name in infos.FINAL_OBS if info.get(name) is not None), None)
        final, given = out.obs, torch.zeros_like(out.started)
        if name:
            given = self._given(info, name)
            final = [where(given, *pair) for pair in zip(self._leaves(info[name]), out.obs, strict=True)]
        # After a true end, the last observation is never valued, so the one before it can stand in.
        torch.logical_and(out.truncated, ~(out.terminated | given), out=out.lost)
        for shown, last, ending, value in zip(out.obs, out.next_obs, final, leaves, strict=True):
            last.copy_(where(out.started, ending, value))
            shown.copy_(value)

    def _given(self, info: Mapping[str, Tree], key: str) -> Tensor:
        """`_KEY` says which of the environments gave `KEY`."""
        flags = self._out.started
        if f"_{key}" not in info:
            return torch.ones_like(flags)
        return torch.as_tensor(info[f"_{key}"], device=flags.device).bool().reshape(-1)

    def _note_infos(self, info: Tree) -> None:
        out = self._out
        if not isinstance(info, Mapping):
            return self._note_listed_infos(info)
        self.has_success |= infos.SUCCESS in info
        for column, key in enumerate(self._keys):
            absent = torch.nan if column else 0.0
            if info.get(key) is not None:
                values = self._numbers(key, info[key])
                out.infos[:, column] = torch.where(self._given(info, key), values, absent)
            elif column or self.has_success:
                out.infos[:, column] = absent

    def _note_listed_infos(self, listed: Tree) -> None:
        self.has_success |= infos.mentions_success(listed)
        rows = [infos.numbers(self._keys, infos.of_one(listed, i, self._keys)) for i in range(len(self.span))]
        self._out.infos.copy_(torch.tensor(rows, dtype=torch.float64))

    def _numbers(self, key: str, values: object) -> Tensor:
        like = self._out.reward
        try:
            return torch.as_tensor(values, dtype=like.dtype, device=like.device).reshape(-1).expand_as(like)
        except (TypeError, ValueError, RuntimeError):
            if key == infos.SUCCESS:
                return torch.full_like(like, infos.NO_NUMBER)
            raise InputError(
                f"info[{key!r}] must hold one number for each environment to be logged, got {values!r:.80}"
            ) from None

    def _check_parts(self, *observations: list[Tensor]) -> None:
        if self._parts:
            found = self._parts.nothing_found(1, self._out.reward.device)
            for leaves in observations:
                found = self._parts.noted(found, [leaf[None] for leaf in leaves])
            self._parts.refuse(found)

    def _leaves(self, obs: Tree) -> list[Tensor]:
        try:
            leaves: list[Tree] = self._structure.flatten_up_to(_as_dicts(obs))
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


def _as_dicts(obs: Tree) -> Tree:
    """A TensorDict is a mapping, but no tree."""
    return {name: _as_dicts(x) for name, x in obs.items()} if isinstance(obs, Mapping) else obs
