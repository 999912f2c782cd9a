"""The loop on a pure environment, where one call plays many steps and their updates."""

import functools
import time

from torch import Tensor

from functional_rl.envs.pure import Env, worlds
from functional_rl.pure.loop import first_world
from functional_rl.run.loops.common import Start
from functional_rl.run.loops.compiled import CompiledLoop
from functional_rl.training.outside import DiscreteParts
from functional_rl.training.stages import Carry, Stages, no_action

# A signal waits for the call to end. How the steps are grouped into calls changes no result.
_SECONDS_PER_CALL, _MOST_STEPS = 0.2, 512


def _checked_step(
    stages: Stages, env: Env, parts: DiscreteParts, both: tuple[Carry, Tensor]
) -> tuple[Carry, Tensor]:
    """`worlds.stepped`, which also notes observations outside their space."""
    carry, found = both
    obs = carry.world.episodes.obs
    choice = stages.choose(carry, obs, carry.world.episodes.steps == 0)
    world, outcome = worlds.advanced(env, carry.world, choice.action, carry.clock.steps)
    found = parts.noted(parts.noted(found, obs), outcome.next_obs)
    return stages.store(carry, choice, outcome)._replace(world=world), found


class FusedLoop(CompiledLoop):
    """It plays the functions that `frl.pure.Loop` scans over, but can stop at any step without compiling."""

    def __init__(self, start: Start) -> None:
        plan, env = start.plan, start.plan.env
        assert isinstance(env, Env)
        settings = worlds.constants(env, [member.settings for member in plan.members], start.keys.device)
        world = first_world(env, start.keys, plan.num_envs, settings)
        super().__init__(start, world.episodes.obs, world)
        self._parts = DiscreteParts(env.observation_space)
        self._outside = self._parts.nothing_found(len(start.keys), start.keys.device)
        step = (
            (functools.partial(_checked_step, self._stages, env, self._parts), (self._carry, self._outside))
            if self._parts
            else (functools.partial(worlds.stepped, self._stages, env), self._carry)
        )
        self._compile({"step": step}, plan.compile_cache_key_with(env))
        self._count = 1

    def advance(self, stop: int) -> None:
        count, started = min(self._count, (stop - self.step) // self.stride), time.perf_counter()
        runs = self._schedule.runs(self.step, count)
        self._routines.sequence(
            tuple(x for steps, calls in runs for x in (("step", steps), ("learn", calls)) if x[1])
        )()
        self.step += count * self.stride
        self._refuse_faults()
        if (seconds := time.perf_counter() - started) > 2 * _SECONDS_PER_CALL:
            self._count = max(1, self._count // 2)
        elif count == self._count and seconds < _SECONDS_PER_CALL:
            self._count = min(2 * count, _MOST_STEPS)

    def _refuse_faults(self) -> None:
        """Compiled code cannot raise. This comes before any log or checkpoint of the steps that it played."""
        numbers = [member.number for member in self._plan.members]
        self._parts.refuse(self._outside, numbers)
        if self._stages.many.action_mask:
            for number, step in zip(numbers, self._carry.tally.spoiled[:, 2].tolist(), strict=True):
                if step:
                    raise no_action(number, step)
