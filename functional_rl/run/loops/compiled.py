"""What the two compiled loops share: one carry that is overwritten in place, and how it is saved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from functional_rl import tree
from functional_rl._base.memory import check_fits
from functional_rl.data.replay import ring
from functional_rl.run import dry_run
from functional_rl.run.loops.common import Episodes, Start
from functional_rl.run.replays import make_replay
from functional_rl.run.store.checkpoints import Checkpoints
from functional_rl.spaces import check_choices
from functional_rl.training.acting import Choice
from functional_rl.training.stages import Carry
from functional_rl.transforms.in_place import InPlace, overwrite, own_copy
from functional_rl.transforms.jit import jit_is_disabled
from functional_rl.tree import Tree


class CompiledLoop:
    """A subclass adds the environments, and says what one step plays."""

    def __init__(self, start: Start, obs: Tree, world: Tree = ()) -> None:
        plan, options = start.plan, start.plan.options
        self.step, self.stride, self.replay, self._plan = 0, plan.num_envs, None, plan
        self._stages, self._schedule = plan.stages(start.many, start.keys.device), plan.schedule
        if start.many.action_mask:
            check_choices(self._stages.actions, start.many.action_mask(obs))
        # Trained weights fill the replay better than chance does.
        warmup = 0 if options.init_from else self._schedule.warmup
        timing: Any = {"warmup": warmup, "horizon": start.first_steps, "anneal_lr": options.anneal_lr}
        carry = own_copy(self._stages.start(start.state, start.keys, obs, **timing)._replace(world=world))
        self._first_choice: Choice = self._stages.choose(carry, obs, carry.tally.lengths == 0)
        example = self._stages.example(self._first_choice)
        self._learns = dry_run.will_learn(self._schedule, options.steps - options.steps % self.stride)
        if self._stages.is_on_policy:
            size = options.rollout_steps * sum(x.nbytes for x in tree.leaves(example))
            check_fits("the rollout", size, start.keys.device, "lower rollout_steps or the number of members")
            self._carry: Carry = carry._replace(data=self._stages.empty_rollout(example))
        else:
            self.replay = make_replay(start, example)
            self._carry = carry._replace(data=self.replay._ring())
        # Compiling shows a faulty part too, and the built-in recipes have tests for the other checks.
        if self._learns and jit_is_disabled() and self._stages.is_on_policy:
            start.many.train_step(carry.state, self._carry.data)
        elif self._learns and self.replay and (jit_is_disabled() or not plan.compile_cache_key):
            dry_run.dry_run_update(
                start, start.many.train_step, example, is_compiled_later=not jit_is_disabled()
            )

    def _compile(self, functions: Mapping[str, tuple[Callable[[Any], Any], Tree]], stored: object) -> None:
        # The update comes first, because tracing it hides the C++ compiler's slow first build.
        update = {"learn": (self._stages.learn, self._carry._replace(world=()))} if self._learns else {}
        names = {**dict.fromkeys(functions, stored), "learn": self._plan.compile_cache_key}
        self._routines = InPlace({**update, **functions}, names, ring.overwriting)

    @property
    def state(self) -> Tree:
        return self._carry.state

    @state.setter
    def state(self, state: Tree) -> None:
        overwrite(self._carry.state, state)
        self._state_changed()

    def _state_changed(self) -> None:
        pass

    def refresh(self) -> None:
        self._routines.refresh()
        self._state_changed()

    def take_episodes(self) -> Episodes:
        self.refresh()
        tally = self._carry.tally
        finished = tally.finished.numpy(force=True).copy()
        tally.finished.zero_()
        return Episodes(finished, tally.spoiled.numpy(force=True), {})

    def latest_rewards(self, steps: int) -> torch.Tensor:
        data = self._carry.data
        back = torch.arange(1, min(steps, data.capacity) + 1, device=data.added.device)
        places = (data.added[:, None] - back).clamp(min=0) % data.capacity
        rewards: torch.Tensor = data.rows.reward.gather(1, places)
        return rewards

    def _tensors(self) -> dict[str, Tree]:
        carry = self._carry
        return {"carry": carry.memory, "world": carry.world, "rollout": () if self.replay else carry.data}

    def _progress(self) -> dict[str, Any]:
        tally = {name: x.tolist() for name, x in self._carry.tally._asdict().items()}
        return {"steps": self.step // self.stride, **tally}

    def snapshot(self, store: Checkpoints) -> tuple[Tree, dict[str, Any]]:
        if not self.replay:
            return self._tensors(), self._progress()
        self.replay._catch_up()
        return self._tensors(), {"collector": self._progress(), "replay": self.replay.snapshot(store)}

    def restore(self, store: Checkpoints, fill: Callable[[Tree], Tree], values: dict[str, Any]) -> int:
        carry, saved = self._carry, values["collector"] if self.replay else values
        overwrite(self._tensors(), fill(self._tensors()))
        if self.replay:
            self.replay.restore(store, values["replay"])
        self.step = saved["steps"] * self.stride
        carry.clock.steps.fill_(saved["steps"])
        carry.clock.calls.fill_(self._schedule.due(self.step))
        # Format 1 lists the episodes.
        listed = {"finished": list(map(finished_of, saved.get("episodes", ()))), "spoiled": 0}
        for name, column in carry.tally._asdict().items():
            column.copy_(torch.tensor((listed | saved)[name], dtype=column.dtype))
        lost = self._restore_environments(saved)
        is_lost = torch.from_numpy(lost).to(carry.clock.steps.device)
        carry.tally.returns.masked_fill_(is_lost, 0)
        carry.tally.lengths.masked_fill_(is_lost, 0)
        if self.replay:
            self.replay.end_episodes(lost)
        else:
            carry.data.truncated[:, (saved["steps"] - 1) % self._stages.rollout_steps] |= is_lost
        return int(lost.sum())

    def _restore_environments(self, saved: dict[str, Any]) -> Any:
        """Return which episodes, [P, N], had to start anew."""
        return np.zeros(self._carry.tally.lengths.shape, bool)


def finished_of(episodes: list[Any]) -> list[float]:
    """The number, total return and total length of pairs of a return and a length."""
    return [len(episodes), sum(x for x, _ in episodes), sum(n for _, n in episodes)]
