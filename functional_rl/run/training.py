"""`train`: run any agent as a population, and write its folder."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from functional_rl import checkpoint
from functional_rl.envs import Environments, evaluate
from functional_rl.envs.environments import EnvSource, make, spaces_of
from functional_rl.envs.groups import Array
from functional_rl.errors import InputError
from functional_rl.run import folder
from functional_rl.run.display import Display
from functional_rl.run.logs import Logs
from functional_rl.run.members import grid, root_keys
from functional_rl.run.off_policy import OffPolicyLoop
from functional_rl.run.options import RunOptions, resolve_options
from functional_rl.run.recipes import Recipe
from functional_rl.transforms.jit import disable_jit, jit
from functional_rl.transforms.population import population
from functional_rl.tree import Tree
from functional_rl.types import Agent

# Fixed, so that a member plays the same evaluation episodes in a population of any size.
_EVALUATION_SLOTS = 10


class Result(NamedTuple):
    """The population's final state, each member's last mean return, and the step at which any diverged."""

    state: Tree
    returns: Array
    diverged: dict[int, int]


def train(
    agent: Agent | Recipe,
    env: EnvSource,
    *,
    steps: int,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train one member of `agent` for each seed and each combination of `settings`, into the folder `out`.

    `env` is a Gymnasium id, or a function that makes an environment or a vector environment.
    `settings` maps a numeric setting to one value or several. `options` are the flags of
    `functional-rl train`, such as `seeds`, `batch_size` and `device`.
    """
    out = Path(out)
    folder.check_unused(out)
    recipe = agent.resolved() if isinstance(agent, Recipe) else None
    if isinstance(agent, Recipe):
        with contextlib.closing(make(env)) as probe:
            agent = agent.build(*spaces_of(probe))
    if not isinstance(agent, Agent):
        raise InputError(f"train takes an Agent, such as frl.agents.td3(...), got {agent!r}")
    run = resolve_options(agent, {"steps": steps, **options})
    members = grid(agent.settings, settings or {}, range(run.first_seed, run.first_seed + run.seeds))
    many, seeds = population(agent), [member.seed for member in members]
    with contextlib.ExitStack() as stack:
        if not run.jit:
            stack.enter_context(disable_jit())
        envs = stack.enter_context(Environments(env, seeds, num_envs=run.num_envs, workers=run.env_workers))
        slots = min(run.eval_episodes, _EVALUATION_SLOTS)
        test_envs = stack.enter_context(Environments(env, seeds, num_envs=slots, evaluation=True))
        display = stack.enter_context(Display(run.steps, quiet=quiet))
        keys = root_keys(members, run.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is unusually high")  # The grid has said so.
            state = many.init(keys, **{name: [m.settings[name] for m in members] for name in agent.settings})
        loop = OffPolicyLoop(many, state, keys, envs, run)
        description = {
            "recipe": recipe and recipe._asdict(),
            "env": env if isinstance(env, str) else None,
            "options": dataclasses.asdict(run),
            "members": [member._asdict() for member in members],
            "threads": torch.get_num_threads(),
        }
        folder.create(out, description)
        logs, act = Logs(out, members, display.say), jit(many.act)
        display.start_clock(0)
        for stop in _stops(run):
            while loop.step + loop.stride <= stop:
                loop.advance()
                display.progress(loop.step)
            if stop % run.log_every == 0 or stop == run.steps:
                logs.metrics(stop, loop.state, loop.collector.episodes)
            if stop % run.eval_every == 0 or stop == run.steps:
                checkpoint.save(out / folder.STATE, loop.state)
                returns = logs.evaluation(
                    stop, loop.state, evaluate(act, loop.state, test_envs, run.eval_episodes)
                )
                display.evaluated(stop, returns)
    display.summary(members, returns)
    return Result(loop.state, returns, logs.diverged)


def _stops(run: RunOptions) -> Iterator[int]:
    step = 0
    while step < run.steps:
        step = min(run.steps, *(step + every - step % every for every in (run.log_every, run.eval_every)))
        yield step
