"""`HostSimulator`: `Environments` as the training loop takes them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from functional_rl.core.protocols import Choice, Saved, Simulated
from functional_rl.envs.host import infos
from functional_rl.envs.host.buffers import Array, Link
from functional_rl.envs.host.environments import Environments
from functional_rl.training.collecting import no_action
from functional_rl.tree import Tree


class HostSimulator:
    """Its world and its outcome are fixed buffers on the agent's device, which each step overwrites."""

    _READ_WHEN_TRACED = ()

    def __init__(self, envs: Environments, device: torch.device) -> None:
        self.in_python = {"simulate": "the environment is not a pure one"}
        self._envs, self._link = envs, Link(envs._buffers, device)
        out = self._link.tensors
        obs, next_obs = map(envs._structure.unflatten, (out.obs, out.next_obs))
        valid, lost = out.valid if envs._has_filler else (), out.lost if envs._may_lose_final_obs else ()
        self.signals, flags = envs._signals.names, (out.terminated, out.truncated)
        signals = out.signals if self.signals else ()
        self.buffers = out.action, Simulated(next_obs, out.reward, *flags, signals, valid, lost)
        self._world = obs, out.started
        # The sum of each info key over the episodes since the last row, and how many of them gave it.
        self._infos = np.zeros((2, envs.shape[0], len(envs._info_keys)))
        # The same for a simulator of tensors, which a step does not wait for.
        self._infos_on_device = torch.from_numpy(self._infos).to(envs._buffers.device, copy=True)

    def reset(self, keys: Tensor) -> Tree:
        """The environments have seeds of their own."""
        self._envs._reset()
        self._link.read()
        return self._world

    def shown(self, world: Tree) -> tuple[Tree, Tensor]:
        obs, started = world
        return obs, started

    def step(self, world: Tree, choice: Choice, steps: Tensor) -> tuple[Tree, Simulated]:
        envs, (action, outcome) = self._envs, self.buffers
        if isinstance(choice.stuck, Tensor):
            self._refuse_empty_masks(choice.stuck.numpy(force=True), steps)
        if choice.action is not action:
            action.copy_(choice.action)
        self._link.write_action()
        restarts = envs._advance()
        if envs._arrays is None:
            if envs._has_infos():
                values = envs._ended_infos_on_device()
                self._infos_on_device += torch.stack([values.nansum(1), (~values.isnan()).sum(1)])
        elif (restarts or envs._has_filler) and envs._has_infos():
            self._infos += infos.totals(envs._ended_infos())
        self._link.read()
        return world, outcome

    def _refuse_empty_masks(self, stuck: Array, steps: Tensor) -> None:
        if b"\x01" not in stuck.tobytes():  # A tenth of the time of `any`.
            return
        envs, each = self._envs, self._envs.shape[1]
        if envs._has_filler:
            out = envs._buffers.tensors
            stuck = stuck & ~(out.terminated | out.truncated).numpy(force=True)
        if stuck.any():
            position = int(stuck.argmax())
            envs._fail(position, no_action(position // each, (int(steps[0]) + 1) * each))

    def check(self, world: Tree, numbers: Sequence[int]) -> None:
        """A step raises at once."""

    def _info_totals(self) -> Array:
        self._infos += self._infos_on_device.numpy(force=True)
        self._infos_on_device.zero_()
        return self._infos

    def take_infos(self, episodes: Array) -> Mapping[str, Sequence[str]]:
        totals, self._infos = self._info_totals(), np.zeros_like(self._infos)
        # An episode before the first `is_success` counts as a failure.
        totals[1, :, 0] = episodes
        return self._envs._info_columns(totals)

    def snapshot(self, world: Tree) -> tuple[Tree, Saved]:
        return (), {
            "started": self._envs._buffers.tensors.started.tolist(),
            "infos": self._info_totals().tolist(),
            "has_success": self._envs._has_success,
            "records": self._envs.records(),
        }

    def restore(self, saved: Saved, steps: int) -> Array:
        envs = self._envs
        _, lost = envs.retrace(saved["records"], steps)
        envs._buffers.tensors.started.copy_(torch.from_numpy(lost | saved["started"]))
        self._infos[:] = saved["infos"]
        envs._logs_success |= saved["has_success"]
        self._link.read()
        return lost
