"""The loop on Gymnasium's environments and on batched simulators, with one compiled call for each step."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from functional_rl._base.errors import InputError
from functional_rl.envs import Environments
from functional_rl.envs.host import infos
from functional_rl.envs.host.buffers import Array, Link
from functional_rl.envs.pure.environment import Outcome
from functional_rl.run.loops.common import Episodes, Start
from functional_rl.run.loops.compiled import CompiledLoop
from functional_rl.training.acting import Choice
from functional_rl.training.collector import refuse_empty_masks
from functional_rl.training.shared_values import SharedValues
from functional_rl.training.stages import Carry, Stages
from functional_rl.transforms.in_place import own_copy
from functional_rl.transforms.jit import jit_is_disabled
from functional_rl.tree import Tree


class _Choosing(NamedTuple):
    carry: Carry
    obs: Tree
    started: Tensor
    choice: Choice
    stuck: Tensor | None


class _Storing(NamedTuple):
    carry: Carry
    choice: Choice
    outcome: Outcome
    valid: Tensor | None
    lost: Tensor | None


def _choose(stages: Stages, x: _Choosing) -> _Choosing:
    choice = stages.choose(x.carry, x.obs, x.started)
    return x._replace(choice=choice, stuck=None if x.stuck is None else stages.stuck(choice))


def _store(stages: Stages, x: _Storing) -> _Storing:
    return x._replace(carry=stages.store(*x))


class HostedLoop(CompiledLoop):
    """After the environments have stepped, one call stores that step, learns and chooses again."""

    def __init__(self, start: Start) -> None:
        envs: Environments = start.envs
        envs._reset()
        self._envs, self._link = envs, Link(envs._buffers, start.keys.device)
        self._link.read()
        out = self._link.tensors
        obs, next_obs = map(envs._structure.unflatten, (out.obs, out.next_obs))
        super().__init__(start, obs)
        choice = own_copy(self._first_choice)._replace(action=out.action)
        outcome = Outcome(next_obs, out.reward, out.terminated, out.truncated)
        valid, lost = out.valid if envs._has_filler else None, out.lost if envs._may_lose_final_obs else None
        storing = _Storing(self._carry, choice, outcome, valid, lost)
        self._stuck = torch.zeros_like(out.started) if start.many.action_mask else None
        choosing = _Choosing(self._carry._replace(data=()), obs, out.started, choice, self._stuck)
        functions: dict[str, Any] = {"store": (_store, storing), "choose": (_choose, choosing)}
        self._compile(
            {n: (functools.partial(fn, self._stages), x) for n, (fn, x) in functions.items()},
            start.plan.compile_cache_key,
        )
        # The sum of each info key over the episodes since the last row, and how many of them gave it.
        self._infos = np.zeros((2, envs.shape[0], len(envs._info_keys)))
        # The same for a simulator of tensors, which a step does not wait for.
        self._infos_on_device = torch.from_numpy(self._infos).to(envs._buffers.device, copy=True)
        self._calls, self._has_chosen, self._has_rows = 0, False, not envs._may_lose_final_obs
        # An environment's step may change a value that a compiled agent of the user's closes over.
        is_watched = envs._runs_users_code and not (start.plan.compile_cache_key or jit_is_disabled())
        self._shared = SharedValues(self._stages, envs._first) if is_watched else None

    def _state_changed(self) -> None:
        self._has_chosen = False

    def advance(self, stop: int) -> None:
        envs, link, sequence = self._envs, self._link, self._routines.sequence
        if not self._has_chosen:
            link.read()
            sequence((("choose", 1),))()
            self._has_chosen = True
        if self._stuck is not None:
            refuse_empty_masks(envs, self._stuck.numpy(force=True), self.step // self.stride)
        link.write_action()
        restarts = envs._advance()
        if envs._arrays is None:
            self._add_infos_on_device()
        elif (restarts or envs._has_filler) and envs._has_infos():
            self._infos += infos.totals(envs._ended_infos())
        link.read()
        if self._shared and self._shared.may_have_changed():
            self._routines.refresh()
        self.step += self.stride
        done, self._calls = self._calls, self._schedule.due(self.step)
        if self._has_rows or self._calls == done:
            sequence((("store", 1), ("learn", self._calls - done), ("choose", 1)))()
        else:
            sequence((("store", 1),))()
            self._require_rows()
            sequence((("learn", self._calls - done), ("choose", 1)))()

    def _require_rows(self) -> None:
        data = self._carry.data
        self._has_rows = bool((data.sizes if self.replay else data.valid.flatten(1).any(1)).all())
        if not self._has_rows:
            raise InputError(
                "there is nothing to learn from: every step so far has reached a time limit, and the "
                "simulator gives no last observation there. Return it in info['final_obs']"
            )

    def _add_infos_on_device(self) -> None:
        if self._envs._has_infos():
            values = self._envs._ended_infos_on_device()
            self._infos_on_device += torch.stack([values.nansum(1), (~values.isnan()).sum(1)])

    def _info_totals(self) -> Array:
        self._infos += self._infos_on_device.numpy(force=True)
        self._infos_on_device.zero_()
        return self._infos

    def take_episodes(self) -> Episodes:
        episodes, totals = super().take_episodes(), self._info_totals()
        self._infos = np.zeros_like(totals)
        # An episode before the first `is_success` counts as a failure.
        totals[1, :, 0] = episodes.finished[:, 0]
        return episodes._replace(infos=self._envs._info_columns(totals))

    def _progress(self) -> dict[str, Any]:
        started = self._envs._buffers.tensors.started.tolist()
        return {
            **super()._progress(),
            "started": started,
            "infos": self._info_totals().tolist(),
            "has_success": self._envs._has_success,
            "records": self._envs.records(),
        }

    def _restore_environments(self, saved: dict[str, Any]) -> Any:
        _, lost = self._envs.retrace(saved["records"], saved["steps"])
        self._envs._buffers.tensors.started.copy_(torch.from_numpy(lost | saved["started"]))
        self._infos[:], self._calls = saved.get("infos", 0), self._schedule.due(self.step)
        self._envs._logs_success |= saved.get("has_success", False)
        self._has_chosen = False
        return lost
