"""The loop on a pure environment, where one call plays many steps and their updates."""

import functools
import time

from functional_rl.pure import Env, worlds
from functional_rl.pure.loop import first_world
from functional_rl.run.loops.common import Start
from functional_rl.run.loops.compiled import CompiledLoop

# A signal waits for the call to end. How the steps are grouped into calls changes no result.
_SECONDS_PER_CALL, _MOST_STEPS = 0.2, 512


class FusedLoop(CompiledLoop):
    """It plays the functions that `frl.pure.Loop` scans over, but can stop at any step without compiling."""

    def __init__(self, start: Start) -> None:
        plan, env = start.plan, start.plan.env
        assert isinstance(env, Env)
        settings = worlds.constants(env, [member.settings for member in plan.members], start.keys.device)
        world = first_world(env, start.keys, plan.num_envs, settings)
        super().__init__(start, world.episodes.obs, world)
        step = functools.partial(worlds.stepped, self._stages, env)
        self._compile({"step": (step, self._carry)}, plan.identity_with(env))
        self._count = 1

    def advance(self, stop: int) -> None:
        count, started = min(self._count, (stop - self.step) // self.stride), time.perf_counter()
        runs = self._schedule.runs(self.step, count)
        self._routines.sequence(
            tuple(x for steps, calls in runs for x in (("step", steps), ("learn", calls)) if x[1])
        )()
        self.step += count * self.stride
        if (seconds := time.perf_counter() - started) > 2 * _SECONDS_PER_CALL:
            self._count = max(1, self._count // 2)
        elif count == self._count and seconds < _SECONDS_PER_CALL:
            self._count = min(2 * count, _MOST_STEPS)
