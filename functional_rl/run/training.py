"""`train`, `resume` and `load_run`: any agent as a population, in and out of a folder."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space

from functional_rl import checkpoint
from functional_rl.envs.environments import EnvSource
from functional_rl.errors import InputError, check_count
from functional_rl.run.description import Description
from functional_rl.run.members import Member, root_keys
from functional_rl.run.plan import make_plan, stored_plan
from functional_rl.run.recipes import Recipe
from functional_rl.run.runner import Result, execute
from functional_rl.run.store import folder
from functional_rl.tree import Tree
from functional_rl.types import Agent


def train(
    agent: Agent | Recipe,
    env: EnvSource | None = None,
    *,
    steps: int,
    out: str | Path,
    dataset: Any = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train one member of `agent` for each seed and each combination of `settings`, into the folder `out`.

    `env` is a Gymnasium id, or a function that makes an environment or a vector environment.
    Offline, `dataset` is a `Dataset` or what `load_dataset` takes, and `env` only evaluates.
    `settings` maps a numeric setting to one value or several. `options` are the flags of
    `functional-rl train`, such as `seeds`, `batch_size` and `device`.
    """
    folder.check_unused(out := Path(out).expanduser())
    plan = make_plan(Description(agent, env, dataset, settings or {}, {"steps": steps, **options}))
    return execute(plan, out, quiet=quiet)


def resume(
    out: str | Path,
    agent: Agent | None = None,
    env: EnvSource | None = None,
    *,
    dataset: Any = None,
    steps: int | None = None,
    quiet: bool = False,
) -> Result:
    """Go on from a run's last checkpoint, as if it had never stopped. A larger `steps` extends it.

    Pass `agent`, `env` or `dataset` only if `train` was given a Python object for it, or it has moved.
    """
    out = Path(out).expanduser()
    plan, described = stored_plan(
        out, {} if steps is None else {"steps": steps}, agent=agent, env=env, dataset=dataset
    )
    if plan.options.steps != (planned := described["options"]["steps"]):
        check_count("steps", steps, planned)
    if plan.options.anneal_lr and plan.options.steps != (first := described.get("first_steps")):
        raise InputError(f"{out} anneals its rate to 0 at step {first}, so it cannot be extended")
    if isinstance(env, str) and described["env"] not in (None, env):
        raise InputError(f"{out} was trained on {described['env']}, so it cannot go on with {env}")
    if not plan.options.checkpoint_every:
        raise InputError(f"{out} was trained with checkpoint_every 0, so it cannot be resumed")
    now = plan.describe()
    for name in ("threads", "versions"):
        if now[name] != described.get(name):
            warnings.warn(
                f"the {name} were {described.get(name)} and are now {now[name]}, so rounding may differ "
                "from an uninterrupted run",
                stacklevel=2,
            )
    return execute(plan, out, described, quiet=quiet)


class TrainedRun(NamedTuple):
    """One member's agent, with any normaliser, and the population's state, whose rows are `members`."""

    agent: Agent
    state: Tree
    members: list[Member]
    observation_space: Space[Any]
    action_space: Space[Any]


def load_run(
    out: str | Path, agent: Agent | None = None, env: EnvSource | None = None, *, dataset: Any = None
) -> TrainedRun:
    """Read a run as of its latest evaluation, onto the CPU. The other arguments are as in `resume`."""
    plan, _ = stored_plan(
        out := Path(out).expanduser(), {"device": "cpu"}, agent=agent, env=env, dataset=dataset
    )
    state = checkpoint.load(out / folder.STATE, plan.initial_state(root_keys(plan.members, "cpu")))
    return TrainedRun(plan.agent, state, plan.members, *plan.spaces)
