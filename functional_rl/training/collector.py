"""`Collector`: a population explores its environments, one batched step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_rl import random
from functional_rl.core.agent import Agent
from functional_rl.core.batches import Transition
from functional_rl.envs.host import infos
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.environments import Environments
from functional_rl.spaces import actions_of, has_no_choice
from functional_rl.training import acting
from functional_rl.training.stages import no_action
from functional_rl.transforms.jit import jit_detached
from functional_rl.tree import Tree


class Collector:
    """Steps `envs` with the exploring policy of the population `many`. `keys`, [P, 2], seed the noise.

    `episodes[member]` lists the return and length of each finished episode; clear it as you like.
    """

    def __init__(self, many: Agent, envs: Environments, keys: Tensor) -> None:
        self.envs = envs
        self.steps = 0
        self.obs = envs.reset()
        self.started = np.ones(envs.shape, bool)
        self.carry: Tree = None
        self.returns, self.lengths = np.zeros(envs.shape), np.zeros(envs.shape, np.int64)
        self.episodes: list[list[tuple[float, int]]] = [[] for _ in range(envs.shape[0])]
        # Over the episodes since `_take_infos`: the sum of each info key, and how many episodes gave it.
        self._infos = np.zeros((2, envs.shape[0], len(envs._info_keys)))
        # For each member, the first step with an observation, and with a reward, that was not finite.
        self._spoiled = np.zeros((envs.shape[0], 2), np.int64)
        self._many, self._keys = many, keys
        self._explore = jit_detached(_explorer(many, envs))

    def example(self, state: Tree) -> Transition:
        """Transitions, [P, N], with the shapes and dtypes that `step` gives. Nothing is stepped."""
        obs, action, extras, *_ = self._choose(state, uniform=False)
        flag = torch.zeros(self.envs.shape, dtype=torch.bool, device=self._keys.device)
        return Transition(obs, _stored(action), flag.float(), flag, obs, flag, extras=extras)

    def step(self, state: Tree, *, uniform: bool = False) -> tuple[Transition, Array]:
        """Step every environment once; with `uniform`, by a uniformly random action.

        Return transitions that lead with [P, N], and a mask that is false on those that must not be learned
        from: filler steps, and time limits whose last observation the simulator has lost.
        """
        obs, action, extras, carry, stuck = self._choose(state, uniform)
        if self._many.action_mask:
            refuse_empty_masks(self.envs, stuck.numpy(force=True), self.steps)
        device, out = action.device, self.envs.step(action.cpu().numpy())
        self.steps, self.carry = self.steps + 1, carry
        shown, self.obs, self.started = self.obs, out.obs, out.started
        counted = self.envs._buffers.tensors.valid.numpy(force=True)
        self.returns += np.where(counted, out.reward, 0.0)
        self.lengths += counted
        for at in zip(*np.nonzero(out.terminated | out.truncated), strict=True):
            self.episodes[at[0]].append((float(self.returns[at]), int(self.lengths[at])))
            self.returns[at], self.lengths[at] = 0.0, 0
        if out.terminated.any() or out.truncated.any():
            self._infos += infos.totals(self.envs._ended_infos())
        for column, parts in enumerate(([*shown, *out.next_obs], [out.reward])):
            for part in (x for x in parts if x.dtype.kind == "f" and not np.isfinite(x).all()):
                is_new = ~np.isfinite(part).reshape(len(part), -1).all(1) & (self._spoiled[:, column] == 0)
                self._spoiled[is_new, column] = self.steps * self.envs.shape[1]
        outcome = [out.reward.astype(np.float32), out.terminated, out.truncated]
        next_obs, reward, terminated, truncated = self.envs._send(out.next_obs, outcome, device)
        step = Transition(obs, _stored(action), reward, terminated, next_obs, truncated, extras=extras)
        return step, out.valid

    def _take_infos(self) -> dict[str, list[Any]]:
        """Each member's mean of the logged `info` keys, as text, over the episodes since the last call."""
        totals, self._infos = self._infos, np.zeros_like(self._infos)
        return self.envs._info_columns(totals)

    def snapshot(self) -> dict[str, Any]:
        """Where collection stands, apart from `carry`, as JSON values."""
        arrays = {name: getattr(self, name).tolist() for name in ("started", "returns", "lengths")}
        arrays["infos"], arrays["has_success"] = self._infos.tolist(), self.envs._has_success
        return {"steps": self.steps, "episodes": self.episodes, "records": self.envs.records(), **arrays}

    def restore(self, carry: Tree, saved: dict[str, Any]) -> Array:
        """Bring a new collector to a snapshot. Return which episodes, [P, N], had to start anew."""
        self.steps, self.carry = saved["steps"], carry
        self._infos[:] = saved.get("infos", 0)
        self.envs._logs_success |= saved.get("has_success", False)
        self.episodes = [[(total, length) for total, length in own] for own in saved["episodes"]]
        self.obs, lost = self.envs.retrace(saved["records"], self.steps)
        self.started = lost | saved["started"]
        self.returns, self.lengths = (np.where(lost, 0, saved[name]) for name in ("returns", "lengths"))
        return lost

    def _choose(self, state: Tree, uniform: bool) -> tuple[Tree, Tensor, Tree, Tree, Tensor]:
        others = [self.started, np.array([self.steps, uniform], np.int64)]
        obs, started, clock = self.envs._send(self.obs, others, self._keys.device)
        if self.carry is None:
            self.carry = self._many.init_carry(state, obs, self._keys)
        return obs, *self._explore(state, self.carry, obs, started, self._keys, clock)


def refuse_empty_masks(envs: Environments, stuck: Array, steps: int) -> None:
    """Before a step. `stuck`, [P, N], says whose mask allows no action, after `steps` of each environment."""
    if b"\x01" not in stuck.tobytes():  # A tenth of the time of `any`.
        return
    if envs._has_filler:
        out = envs._buffers.tensors
        stuck = stuck & ~(out.terminated | out.truncated).numpy(force=True)
    if stuck.any():
        position = int(stuck.argmax())
        envs._fail(position, no_action(position // envs.shape[1], (steps + 1) * envs.shape[1]))


def _stored(action: Tensor) -> Tensor:
    return action.float() if action.is_floating_point() else action


def _explorer(many: Agent, envs: Environments) -> Callable[..., tuple[Tensor, Tree, Tree, Tensor]]:
    actions = actions_of(envs.action_space)

    def explore(
        state: Tree, carry: Tree, obs: Tree, started: Tensor, keys: Tensor, clock: Tensor
    ) -> tuple[Tensor, Tree, Tree, Tensor]:
        step, uniform = clock
        keys, uniform = random.fold_in(keys, step), uniform.bool().expand(len(keys))
        stuck = (
            has_no_choice(actions, many.action_mask(obs)) if many.action_mask else torch.zeros_like(started)
        )
        return *acting.choose(many, actions, state, carry, obs, started, keys, uniform)[1:], stuck

    return explore
