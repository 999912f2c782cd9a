"""Carries out a plan, from its start or from its checkpoint."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from functional_rl import checkpoint, random
from functional_rl.envs import Collector, Environments, evaluate
from functional_rl.envs.groups import Array
from functional_rl.errors import InputError
from functional_rl.run.display import Display
from functional_rl.run.logs import Logs
from functional_rl.run.loops.common import ACTING_STREAM, EVOLUTION_STREAM, Loop, Start
from functional_rl.run.loops.off_policy import OffPolicyLoop
from functional_rl.run.loops.offline import OfflineLoop
from functional_rl.run.loops.on_policy import OnPolicyLoop
from functional_rl.run.loops.overlapped import OverlappedLoop
from functional_rl.run.members import root_keys
from functional_rl.run.plan import Plan
from functional_rl.run.signals import Interruptions
from functional_rl.run.store import folder
from functional_rl.run.store.checkpoints import Checkpoints, digest
from functional_rl.run.tensorboard import Boards
from functional_rl.transforms.evolution import exploit_and_explore
from functional_rl.transforms.jit import disable_jit, jit_detached
from functional_rl.transforms.population import population
from functional_rl.tree import Tree

# Fixed, so that a member plays the same evaluation episodes in a population of any size.
_EVALUATION_SLOTS = 10
_LOOPS: dict[str, Any] = {"replay": OffPolicyLoop, "rollouts": OnPolicyLoop, "dataset": OfflineLoop}


class Result(NamedTuple):
    """The population's final state, each member's last mean return, and the step at which any diverged.

    `returns` is None for an offline run without an environment.
    """

    state: Tree
    returns: Array | None
    diverged: dict[int, int]


def execute(plan: Plan, out: Path, described: dict[str, Any] | None = None, *, quiet: bool = False) -> Result:
    """Run a plan into a new folder or, given the description stored there, go on from its checkpoint."""
    with contextlib.ExitStack() as stack:
        runner = _Runner(plan, out, stack, quiet, described)
        result = runner.run()
    runner.display.summary(plan, result.state, result.returns)
    return result


class _Runner:
    def __init__(
        self,
        plan: Plan,
        out: Path,
        stack: contextlib.ExitStack,
        quiet: bool,
        described: dict[str, Any] | None,
    ) -> None:
        self.plan, self.out, self.options = plan, out, plan.options
        self.signals = stack.enter_context(Interruptions())
        if not self.options.jit:
            stack.enter_context(disable_jit())
        boards = None
        if self.options.tensorboard:
            boards = stack.enter_context(contextlib.closing(Boards(out, plan.members)))
        self.many = population(plan.agent, sequential=self.options.sequential)
        self.keys = root_keys(plan.members, self.options.device)
        self.act = jit_detached(self.many.act)
        # Workers are forked before the lock is taken, so that none of them can outlive the run with it.
        make_loop = self._open_environments(stack)
        self.display = stack.enter_context(Display(self.options.steps, quiet=quiet))
        self.logs = Logs(out, plan, self.display.say, boards)
        # The last step whose logs are written, and the mean returns of the last evaluation.
        self.logged = 0
        self.returns: Array | None = None
        if described is None:
            self.description = {**plan.describe(), "first_steps": self.options.steps}
            self.loop = make_loop(self.options.steps)
            stack.enter_context(folder.locked(out))
            folder.check_unused(out)
            self.store = Checkpoints(out)
        else:
            stack.enter_context(folder.locked(out))
            self.store = Checkpoints(out)
            if self.store.values and self.store.values["run"] != _identity(described):
                raise InputError(
                    f"the settings in {out / folder.DESCRIPTION} were changed after the checkpoint"
                )
            # Options that a later release adds stay out, or the checkpoint would no longer match.
            self.description = {**described, "options": {**described["options"], "steps": self.options.steps}}
            if self.options.checkpoint_every:
                self.store.begin()
            self.loop = make_loop(described["first_steps"])
            self._restore()
        if self.description != described:
            folder.write_json(out / folder.DESCRIPTION, self.description)
        if self.options.checkpoint_every:
            self.store.begin()

    def _open_environments(self, stack: contextlib.ExitStack) -> Callable[[int], Loop]:
        plan, options = self.plan, self.options
        seeds = [member.seed for member in plan.members]
        state = plan.initial_state(self.keys)

        def opened(seeds: list[int], **more: Any) -> Any:
            return plan.env and stack.enter_context(Environments(plan.env, seeds, **more))

        slots = min(options.eval_episodes, _EVALUATION_SLOTS)
        self.test_envs = opened(seeds, num_envs=slots, evaluation=True)
        if options.pbt_every:
            self._evolved(state, np.zeros(len(seeds)))  # Refuses a state that it cannot copy, now.
            # The same episodes for all, and none that eval.csv reports: selection would flatter those.
            self.ranking_envs = opened([max(seeds) + 1] * len(seeds), num_envs=slots, evaluation=True)
        source: Any = plan.dataset
        if source is None:
            envs = opened(seeds, num_envs=options.num_envs, workers=options.env_workers)
            source = Collector(self.many, envs, random.fold_in(self.keys, ACTING_STREAM))
        kind = OverlappedLoop if options.overlap else _LOOPS[plan.agent.learns_from]
        return lambda first_steps: kind(Start(self.many, state, self.keys, source, options, first_steps))

    def run(self) -> Result:
        options, loop = self.options, self.loop
        periods = {options.log_every, options.eval_every, options.checkpoint_every, options.pbt_every} - {0}
        self.signals.holding = bool(options.checkpoint_every)
        self.display.start_clock(loop.step)
        while self.logged < options.steps:
            stop = min(options.steps, *(self.logged + n - self.logged % n for n in periods))
            while loop.step + loop.stride <= stop and not self.signals.pending:
                loop.advance()
                self.display.progress(loop.step)
            if self.signals.pending:
                self._save()
                self.display.say(f"Saved at step {loop.step}. To go on: functional-rl resume {self.out}")
                self.signals.stop()
            self._reach(stop)
        self.signals.holding = False
        if self.signals.pending:
            self.signals.stop()
        return Result(loop.state, self.returns, self.logs.diverged)

    def _reach(self, step: int) -> None:
        options, loop, last = self.options, self.loop, step == self.options.steps

        def due(period: int) -> bool:
            return bool(period) and (last or step % period == 0)

        if due(options.log_every):
            self.logs.metrics(step, loop.state, loop.collector)
        if due(options.eval_every):
            checkpoint.save(self.out / folder.STATE, loop.state)
            if self.test_envs:
                self.returns = self.logs.evaluation(step, loop.state, self._play(self.test_envs))
            self.display.evaluated(step, self.returns)
        self.logged = step
        if due(options.pbt_every) and not last:
            scores = self.logs.sound(step, loop.state, self._play(self.ranking_envs)).mean(1)
            loop.state, parents = self._evolved(loop.state, scores, step)
            self.logs.lineage(step, loop.state, scores, parents.tolist())
        if last and options.save_replay and isinstance(loop, OffPolicyLoop):
            loop.save_replay(self.out, self.plan.members, self.display.say)
        if due(options.checkpoint_every):
            self._save()

    def _play(self, envs: Environments) -> Array:
        return evaluate(self.act, self.loop.state, envs, self.options.eval_episodes)

    def _evolved(self, state: Tree, scores: Array, step: int = 0) -> tuple[Tree, torch.Tensor]:
        return exploit_and_explore(
            state,
            torch.from_numpy(scores).to(self.keys.device),
            random.fold_in(random.fold_in(self.keys[0], EVOLUTION_STREAM), step),
            {name: self.plan.agent.settings[name] for name in self.plan.evolved},
            fraction=self.options.pbt_fraction,
            factor=self.options.pbt_factor,
        )

    def _save(self) -> None:
        try:
            tensors, values = self.loop.snapshot(self.store)
            self.store.commit(
                {
                    "run": _identity(self.description),
                    "state": self.store.write("state", self.loop.state),
                    "tensors": self.store.write("loop", tensors),
                    "loop": values,
                    "logged": self.logged,
                    "logs": self.logs.snapshot(),
                    "returns": None if self.returns is None else self.returns.tolist(),
                }
            )
        except OSError as error:
            raise OSError(
                f"cannot write a checkpoint in {self.out}: {error.strerror}. Any earlier one is whole; "
                "mend the cause, then resume"
            ) from error

    def _restore(self) -> None:
        saved, loop = self.store.values, self.loop
        if saved:
            if saved["logged"] > self.options.steps:
                raise InputError(f"{self.out} has already reached step {saved['logged']}")
            loop.state = self.store.fill(saved["state"], loop.state)
            if lost := loop.restore(
                self.store, functools.partial(self.store.fill, saved["tensors"]), saved["loop"]
            ):
                warnings.warn(
                    f"{lost} of the environments could not be restored in mid-episode and start a new one, "
                    "so this run will differ from an uninterrupted one",
                    stacklevel=2,
                )
            self.logged, self.returns = saved["logged"], saved["returns"] and np.array(saved["returns"])
        self.logs.restore(saved and saved["logs"])
        self.store.tidy()
        self.display.say(f"Resuming from step {loop.step}.")


def _identity(description: dict[str, Any]) -> str:
    """A checksum of all that a resumed run must share with its checkpoint."""
    options = {name: x for name, x in description["options"].items() if name != "steps"}
    return digest({**description, "format": folder.FORMAT, "options": options})
