"""What a run adds to its environments' own steps, and what their set-up and their images cost."""

import contextlib
import functools
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import functional_rl as frl
from benchmarks.harness import Figure, Stepper, in_new_process, interleave
from benchmarks.whole_runs import TASKS
from functional_rl.run.description import Description
from functional_rl.run.plan_building import make_plan
from functional_rl.run.runner import _Runner
from functional_rl.training.driver import LEARN

_STEPS = 128
_open = contextlib.ExitStack()


def loop_of(recipe: frl.Recipe, env: Any, **options: Any) -> Any:
    """The loop that `train` would run, which stays open until the process ends."""
    sizes = {"steps": 10**8} if recipe.algorithm == "ppo" else {"steps": 10**8, "replay_size": 20_000}
    plan = make_plan(Description(recipe, env, None, {}, sizes | options))
    warnings.filterwarnings("ignore", "no update will be made")
    return _Runner(plan, Path(_open.enter_context(tempfile.TemporaryDirectory())), _open, True, None, {}).loop


def _loop(name: str, members: int) -> Any:
    task = TASKS[name]
    loop = loop_of(frl.Recipe(name, task.arguments), task.env, seeds=members, **task.options)
    # By now CartPole's episodes have their usual lengths.
    while loop.step < task.steps // 10:
        loop.advance(task.steps)
    return loop


def _whole_steps(name: str, members: int) -> Stepper:
    loop = _loop(name, members)
    return Stepper(lambda: [loop.advance(10**8) for _ in range(_STEPS)], _STEPS)


def _updates(name: str, members: int) -> Stepper:
    loop = _loop(name, members)
    due = loop.schedule.due(loop.step + _STEPS * loop.stride) - loop.schedule.due(loop.step)
    one = loop.stages.player(((LEARN, 1),))
    return Stepper(lambda: [one() for _ in range(due)], _STEPS)


def _bare_steps(name: str, members: int) -> Stepper:
    """CartPole's actions hold the pole up, since resets would flatter the run."""
    task = TASKS[name]
    envs = [gym.make(task.env) for _ in range(members * task.options.get("num_envs", 1))]
    obs, actions = envs[0].reset(seed=0)[0], []
    for _ in range(envs[0].spec.max_episode_steps):
        actions.append(np.int64(obs @ [0.1, 0.5, 10, 2] > 0) if name == "ppo" else np.zeros(1, np.float32))
        obs = envs[0].step(actions[-1])[0]

    def episode() -> None:
        for env in envs:
            env.reset(seed=0)
        for action in actions:
            for env in envs:
                env.step(action)

    return Stepper(episode, len(actions))


def gymnasium_steps() -> Iterator[Figure]:
    """One step of a run, beside a bare loop over the environments and the updates alone."""
    for name in ("td3", "ppo"):
        for members in (4, 16):
            parts = {"a run's step": _whole_steps, "bare environments": _bare_steps, "updates": _updates}
            timings = interleave(
                {f"{name}, P={members}: {n}": functools.partial(fn, name, members) for n, fn in parts.items()}
            )
            whole, bare, updates = (x.micros for x in timings.values())
            yield Figure(
                f"{name.upper()} on Gymnasium, P={members}: step / its parts",
                whole / (bare + updates),
                1.25,
                True,
            )


def _collecting(workers: int) -> Stepper:
    recipe = frl.Recipe("td3", {"hidden": [64, 64]})
    loop = loop_of(recipe, "HalfCheetah-v5", seeds=16, warmup=10**8, workers=workers, eval_episodes=1)
    return Stepper(lambda: [loop.advance(10**8) for _ in range(_STEPS)], _STEPS)


def workers() -> Iterator[Figure]:
    """Acting, stepping and storing for 16 members on HalfCheetah, without updates."""
    alone, shared = interleave({f"--workers {n}": functools.partial(_collecting, n) for n in (0, 2)}).values()
    yield Figure("collecting HalfCheetah: 2 workers / one process", alone.micros / shared.micros, 1.5)


def _seconds_to_set_up(count: int) -> float:
    frl.envs.Environments("CartPole-v1", [0]).close()
    start = time.perf_counter()
    with frl.envs.Environments("CartPole-v1", range(10), num_envs=count // 10) as envs:
        envs.reset()
        return time.perf_counter() - start


def set_up() -> Iterator[Figure]:
    """Making and resetting copies of CartPole, the best of 3 processes."""
    few, many = (min(in_new_process(_seconds_to_set_up, count) for _ in range(3)) for count in (1000, 10_000))
    print(f"  1,000 take {few:.2f} s, and 10,000 take {many:.2f} s")
    yield Figure("setting up 10,000 environments / 1,000", many / few, 12, at_most=True)


class Static(gym.Env):
    """Random 84x84 frames, in episodes of 100 steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = -1
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.np_random.integers(256, size=(84, 84), dtype=np.uint8), 0.0, False, self.steps == 100, {}


def _bytes_per_row(rows: int) -> float:
    loop = loop_of(frl.Recipe("dqn"), Static, frame_stack=4, warmup=10**8, replay_size=rows)
    for _ in range(2 * rows):
        loop.advance(10**8)
    held = [x for x in frl.tree.leaves(vars(loop.storage.replay)) if isinstance(x, torch.Tensor)]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in held}.values()) / rows


def pixel_replay() -> Iterator[Figure]:
    """All of a replay's tensors, once a run has filled its 20,000 rows of four 84x84 frames twice over."""
    yield Figure(
        "pixel replay: frames per row", in_new_process(_bytes_per_row, 20_000) / 84**2, 1.2, at_most=True
    )
