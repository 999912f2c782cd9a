"""`train`, `resume` and `load_run`: any agent as a population, in and out of a folder."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space

from functional_rl import checkpoint
from functional_rl._base.errors import InputError, check_count
from functional_rl.core.agent import Agent
from functional_rl.envs.host.sources import EnvSource
from functional_rl.run import behaviour
from functional_rl.run.description import Description
from functional_rl.run.evaluating import best_record
from functional_rl.run.members import Member, Settings, root_keys
from functional_rl.run.plan import Plan
from functional_rl.run.plan_building import make_plan, stored_plan
from functional_rl.run.recipes import Recipe
from functional_rl.run.runner import Callback, Result, execute
from functional_rl.run.store import folder
from functional_rl.run.store import trust as trusting
from functional_rl.tree import Tree


def train(
    agent: Agent | Recipe,
    env: EnvSource | None = None,
    *,
    steps: int,
    out: str | Path,
    dataset: Any = None,
    settings: Settings | None = None,
    quiet: bool = False,
    on_evaluation: Callback | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Result:
    """Train one member of `agent` for each seed and each combination of `settings`, into the folder `out`.

    `env` is a Gymnasium id, or a function that makes an environment or a vector environment.
    Offline, `dataset` is a `Dataset` or what `load_dataset` takes, and `env` only evaluates.
    `settings` maps a numeric setting to one value or several; a list of such dicts, with one value each,
    gives just those combinations. `on_evaluation(step, state, returns)` follows each evaluation, and stops
    the run by returning true. `options` are the flags of `functional-rl train`, such as `seeds` and `device`.
    `overwrite` replaces an earlier run in `out`, once the new one has passed its checks.

    >>> import tempfile
    >>> tiny = {"steps": 8, "warmup": 4, "batch_size": 4, "eval_episodes": 1, "jit": False, "quiet": True}
    >>> with tempfile.TemporaryDirectory() as out:
    ...     result = train(Recipe("dqn"), "CartPole-v1", out=out, settings={"lr": [1e-4, 1e-3]}, **tiny)
    >>> result.returns.shape
    (2,)
    """
    out = Path(out).expanduser()
    (folder.check_replaceable if overwrite else folder.check_unused)(out)
    description = Description(
        agent, env, dataset, {} if settings is None else settings, {"steps": steps, **options}
    )
    return execute(make_plan(description), out, quiet=quiet, on_evaluation=on_evaluation, overwrite=overwrite)


def resume(
    out: str | Path,
    agent: Agent | None = None,
    env: EnvSource | None = None,
    *,
    dataset: Any = None,
    steps: int | None = None,
    quiet: bool = False,
    eval_env: EnvSource | None = None,
    replay: Callable[..., Any] | None = None,
    on_evaluation: Callback | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    allow_changes: bool = False,
    eval_max_steps: int | None = None,
) -> Result:
    """Go on from a run's last checkpoint, as if it had never stopped. A larger `steps` extends it.

    Pass `agent`, `env`, `dataset`, `eval_env` or `replay` only if `train` was given a Python object for it,
    or it has moved. `env_kwargs` gives the run's credentials again, which no folder stores. `trust` lets a
    folder that no run of yours wrote import and call the code that it names, from now on. `allow_changes`
    goes on although the agent or an environment no longer behaves as it did. `eval_max_steps` replaces the
    run's own, for this call.
    """
    out = Path(out).expanduser()
    changes = {"steps": steps, "eval_env": eval_env, "replay": replay, "eval_max_steps": eval_max_steps}
    if trust:
        trusting.grant(out)
    given = {"agent": agent, "env": env, "dataset": dataset, "env_kwargs": env_kwargs}
    plan, described = stored_plan(out, changes, trust=trust, **given)
    if plan.options.steps != (planned := described["options"]["steps"]):
        check_count("steps", steps, planned)
        plan.agent.assumes.check_extension(planned, plan.options.steps)
    if plan.options.anneal_lr and plan.options.steps != (first := described.get("first_steps")):
        raise InputError(f"{out} anneals its rate to 0 at step {first}, so it cannot be extended")
    if isinstance(env, str) and described["env"] not in (None, env):
        raise InputError(f"{out} was trained on {described['env']}, so it cannot go on with {env}")
    if not plan.options.checkpoint_every:
        raise InputError(f"{out} was trained with checkpoint_every 0, so it cannot be resumed")
    records = behaviour.checked(plan, described, "train", out, allow_changes=allow_changes)
    now = plan.describe()
    for name in ("threads", "versions"):
        if now[name] != described.get(name):
            warnings.warn(
                f"the {name} were {described.get(name)} and are now {now[name]}, so rounding may differ "
                "from an uninterrupted run",
                stacklevel=2,
            )
    return execute(plan, out, described, records=records, quiet=quiet, on_evaluation=on_evaluation)


class TrainedRun(NamedTuple):
    """One member's agent, with any normaliser, and the population's state, whose rows are `members`."""

    agent: Agent
    state: Tree
    members: list[Member]
    observation_space: Space[object]
    action_space: Space[object]

    def __repr__(self) -> str:
        return (
            f"TrainedRun({len(self.members)} members, from {self.observation_space} to {self.action_space})"
        )


def load_run(
    out: str | Path,
    agent: Agent | None = None,
    env: EnvSource | None = None,
    *,
    dataset: Any = None,
    best: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    allow_changes: bool = False,
) -> TrainedRun:
    """Read a run as of its latest evaluation, onto the CPU. The other arguments are as in `resume`.

    With `best`, each member is as of its best evaluation, which `keep_best` keeps. A member that has diverged
    is as it was last saved before that.
    """
    out = Path(out).expanduser()
    if trust:
        trusting.grant(out)
    given = {"agent": agent, "env": env, "dataset": dataset, "env_kwargs": env_kwargs, "trust": trust}
    plan, state = stored_state(out, best, False, allow_changes, **given)
    return TrainedRun(plan.agent, state, plan.members, *plan.spaces)


def stored_state(
    out: Path,
    best: bool,
    evaluates: bool,
    allow_changes: bool,
    eval_env: Any = None,
    options: Mapping[str, Any] = {},
    **given: Any,
) -> tuple[Plan, Tree]:
    """Unless it `evaluates`, the plan does without the evaluation environment."""
    changes = {"device": "cpu", "replay": "", "eval_env": eval_env if evaluates else "", **options}
    if "score_wrapped" not in folder.read_json(out / folder.DESCRIPTION).get("options", ()):
        changes["score_wrapped"] = False  # A new score need not match the old log.
    plan, stored = stored_plan(out, changes, **given)
    # Whoever names an environment to evaluate in means that one.
    is_chosen = eval_env is not None or (isinstance(given["env"], str) and given["env"] != stored["env"])
    is_chosen = is_chosen or bool(options.get("eval_as_is") and plan.options.eval_env)
    use: behaviour.Use = "score" if evaluates and not is_chosen else "act"
    if not allow_changes:
        behaviour.checked(plan, stored, use, out, allow_changes=False)
    state = plan.initial_state(root_keys(plan.members, "cpu"))
    if best and not plan.options.keep_best:
        raise InputError(f"{out} was trained without keep_best (--keep-best), so it has no best weights")
    if not (path := out / (folder.BEST if best else folder.STATE)).exists():
        raise InputError(f"{out} has no {path.name}, which a run writes at each evaluation")
    return plan, checkpoint.load(path, best_record(state))["state"] if best else checkpoint.load(path, state)
