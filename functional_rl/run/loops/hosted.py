"""The loop on Gymnasium's environments and on batched simulators, with one compiled call for each step."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from functional_rl.envs import Environments, infos
from functional_rl.envs.buffers import Link
from functional_rl.pure.acting import Choice
from functional_rl.pure.environment import Outcome
from functional_rl.pure.stages import Carry, Stages
from functional_rl.run.loops.common import Episodes, Start
from functional_rl.run.loops.compiled import CompiledLoop
from functional_rl.transforms.in_place import own_copy
from functional_rl.tree import Tree


class _Choosing(NamedTuple):
    carry: Carry
    obs: Tree
    started: Tensor
    choice: Choice


class _Storing(NamedTuple):
    carry: Carry
    choice: Choice
    outcome: Outcome
    valid: Tensor | None


def _choose(stages: Stages, x: _Choosing) -> _Choosing:
    return x._replace(choice=stages.choose(x.carry, x.obs, x.started))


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
        storing = _Storing(self._carry, choice, outcome, out.valid if envs._has_filler else None)
        choosing = _Choosing(self._carry._replace(data=()), obs, out.started, choice)
        functions: dict[str, Any] = {"store": (_store, storing), "choose": (_choose, choosing)}
        self._compile(
            {n: (functools.partial(fn, self._stages), x) for n, (fn, x) in functions.items()},
            start.plan.identity,
        )
        # The sum of each info key over the episodes since the last row, and how many of them gave it.
        self._infos = np.zeros((2, envs.shape[0], len(envs._info_keys)))
        self._calls, self._has_chosen = 0, False

    def _state_changed(self) -> None:
        self._has_chosen = False

    def advance(self, stop: int) -> None:
        envs, link, sequence = self._envs, self._link, self._routines.sequence
        if not self._has_chosen:
            link.read()
            sequence((("choose", 1),))()
            self._has_chosen = True
        link.write_action()
        if (envs._advance() or envs._has_filler) and envs._has_infos():
            self._infos += infos.totals(envs._ended_infos())
        link.read()
        self.step += self.stride
        done, self._calls = self._calls, self._schedule.due(self.step)
        sequence((("store", 1), ("learn", self._calls - done), ("choose", 1)))()

    def take_episodes(self) -> Episodes:
        episodes, totals, self._infos = super().take_episodes(), self._infos, np.zeros_like(self._infos)
        # An episode before the first `is_success` counts as a failure.
        totals[1, :, 0] = episodes.finished[:, 0]
        return episodes._replace(infos=self._envs._info_columns(totals))

    def _progress(self) -> dict[str, Any]:
        started = self._envs._buffers.tensors.started.tolist()
        return {
            **super()._progress(),
            "started": started,
            "infos": self._infos.tolist(),
            "records": self._envs.records(),
        }

    def _restore_environments(self, saved: dict[str, Any]) -> Any:
        _, lost = self._envs.retrace(saved["records"], saved["steps"])
        self._envs._buffers.tensors.started.copy_(torch.from_numpy(lost | saved["started"]))
        self._infos[:], self._calls = saved.get("infos", 0), self._schedule.due(self.step)
        self._has_chosen = False
        return lost
