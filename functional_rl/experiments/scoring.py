"""`evaluate`: scores a stored run on new episodes, and can record one as a video."""

import contextlib
import dataclasses
import importlib.util
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch

from functional_rl import checkpoint, tree
from functional_rl._base.errors import InputError, check_count
from functional_rl.core.agent import Agent
from functional_rl.data import Dataset
from functional_rl.envs import Batched
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.evaluation import UNWRAPPED_RETURN, Played
from functional_rl.envs.host.sources import EnvSource, make
from functional_rl.envs.pure import Env
from functional_rl.experiments.sweeps.record import run_folders
from functional_rl.run.env_sources import check_stored
from functional_rl.run.plan import Plan
from functional_rl.run.players import player
from functional_rl.run.store import folder, states
from functional_rl.run.store import trust as trusting
from functional_rl.run.training import stored_state
from functional_rl.transforms.jit import disable_jit
from functional_rl.transforms.population import population
from functional_rl.tree import Tree

# Far from the seeds that runs use, and the last whose episodes' own seeds fit in 32 bits.
_SEED = 2**15 - 1
_MOST_EPISODES, _MOST_FRAMES = 1_000_000, 1000


class Scores(dict[int, Array]):
    """Each member's returns. `unwrapped` has its mean return beneath any wrapper that changed rewards."""

    def __init__(self) -> None:
        self.unwrapped: dict[int, float] = {}


def evaluate(
    out: str | Path,
    agent: Agent | None = None,
    env: EnvSource | None = None,
    *,
    dataset: Dataset | str | Path | None = None,
    eval_env: EnvSource | None = None,
    episodes: int = 100,
    best: bool = False,
    member: int | None = None,
    video: str | Path | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    trust: bool = False,
    allow_changes: bool = False,
    eval_max_steps: int | None = None,
    eval_as_is: bool | None = None,
) -> Scores:
    """Score the members of a run or a sweep on new episodes. Nothing in the folder changes.

    All members play the same greedy episodes, which training has not seen. A member that has diverged gets
    NaN, unless `member` asks for its last finite weights or `best` for its best.

    Args:
        out: The folder of a run or a sweep.
        agent: The `Agent` that `train` was given. A run of a `Recipe` needs none.
        env: The environment, if `train` was given a Python object for it or, offline, none.
        dataset: The data set, if `train` was given it as a Python object, or if it has moved.
        eval_env: An environment to play in place of the one that the run was evaluated in.
        episodes: How many each member plays, at most a million.
        best: Takes each member as of its best evaluation. The run must have had `keep_best`.
        member: The number of the one member to score. None scores all.
        video: A new `.gif` file for the first episode of `member`, or of the first member. It shows up to
            1,000 steps, and needs the `report` extra and the environment's renderer.
        env_kwargs: The run's credentials again, such as an `api_key`, which no folder stores.
        trust: Lets a folder that no run of yours wrote import and call the code that it names, from now on.
        allow_changes: Goes on although the agent or an environment no longer behaves as it did.
        eval_max_steps: Replaces the run's option of that name, for this call.
        eval_as_is: Replaces the run's option of that name, for this call.

    Returns:
        A dict from each member's number to the return of each episode, [episodes]. Where a wrapper changed
        the rewards, its attribute `unwrapped` has each member's mean return beneath the wrappers.

    >>> tiny = {"warmup": 4, "batch_size": 4, "eval_episodes": 1, "jit": False, "quiet": True}
    >>> recipe = frl.Recipe("dqn", {"hidden": [8]})
    >>> result = frl.train(recipe, "CartPole-v1", steps=8, out="runs/scored", **tiny)
    >>> frl.evaluate("runs/scored", episodes=3)[0].shape
    (3,)
    """
    check_count("episodes", episodes)
    if episodes > _MOST_EPISODES:
        raise InputError(f"episodes must be at most {_MOST_EPISODES:,}, got {episodes:,}")
    if video is not None:
        _check_video(video := Path(video).expanduser())
    returns, changes = Scores(), {"eval_max_steps": eval_max_steps, "eval_as_is": eval_as_is}
    out = Path(out).expanduser()
    if trust:
        trusting.grant(out)
    given = {"agent": agent, "env": env, "dataset": dataset, "env_kwargs": env_kwargs, "trust": trust}
    for path in run_folders(out, member):
        plan, state = stored_state(path, best, True, allow_changes, eval_env, changes, **given)
        if env is not None and plan.options.eval_env and eval_env is None and isinstance(env, str):
            raise InputError(f"{path} is evaluated in its eval_env, so pass {env} as that (--eval-env)")
        if plan.eval_env is None:
            raise InputError(f"{path} was trained without an environment; pass one, as --env or env=")
        with plan.scrubbing():
            if not plan.options.eval_as_is:
                check_stored(plan.env, plan.eval_env)
            rows = [row for row, own in enumerate(plan.members) if member in (None, own.number)]
            if video is not None and not returns:
                checkpoint.write_atomically(video, _recording(plan, tree.take(state, rows[:1])))
            chosen = dataclasses.replace(plan, members=[plan.members[row] for row in rows])
            played = _play(chosen, tree.take(state, rows), episodes)
        numbers = [own.number for own in chosen.members]
        diverged = states.diverged_members(path) if member is None and not best else ()
        played.returns[[number in diverged for number in numbers]] = np.nan
        returns.update(zip(numbers, played.returns, strict=True))
        for number, mean in zip(numbers, played.infos.get(UNWRAPPED_RETURN, ()), strict=False):
            returns.unwrapped[number] = np.nan if number in diverged else float(mean)
    return returns


def _play(plan: Plan, state: Tree, episodes: int) -> Played:
    many = population(plan.agent, sequential=plan.options.sequential)
    # Compiling would take longer than most evaluations do.
    with contextlib.ExitStack() as stack, torch.no_grad(), disable_jit():
        each = player(plan, many, stack, [_SEED] * len(plan.members), episodes)
        each.compile(state)
        return each.play(lambda steps, finished: None)


def _check_video(path: Path) -> None:
    folder.check_new_file(path, (".gif",))
    if importlib.util.find_spec("PIL") is None:
        raise InputError("a video needs the report extra: pip install matplotlib scipy")


class _Filming(gym.Wrapper[object, object, object, object]):
    def __init__(self, env: gym.Env[object, object]) -> None:
        super().__init__(env)
        self.frames: list[Any] = []

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        from PIL import Image

        if len(self.frames) < _MOST_FRAMES:
            self.frames.append(Image.fromarray(np.asarray(self.env.render())).quantize())
        return self.env.step(action)


def _recording(plan: Plan, state: Tree) -> bytes:
    assert plan.eval_env
    if isinstance(plan.eval_env, Env | Batched):
        raise InputError("a video needs a Gymnasium environment; name one with the same spaces in eval_env")
    try:
        env = make(plan.eval_env, render_mode="rgb_array")
    except InputError:
        env = make(plan.eval_env)  # A function may set the mode itself.
    if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
        env.close()
        raise InputError(
            'a video needs an ordinary environment that can be made with render_mode="rgb_array"'
        )
    filming = _Filming(env)
    try:
        _play(dataclasses.replace(plan, eval_env=lambda: filming, members=plan.members[:1]), state, 1)
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"cannot draw the environment: {error}") from error
    first, *others = filming.frames
    timing = {"duration": 1000 / (env.metadata.get("render_fps") or 30), "loop": 0}
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=others, **timing)
    return file.getvalue()
