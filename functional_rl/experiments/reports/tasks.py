"""Names the task that each run was scored on, so that unlike tasks get unlike names."""

from collections.abc import Sequence
from pathlib import Path

from functional_rl._migrate import Habits
from functional_rl.envs.host.teams import STATE
from functional_rl.experiments.reports.evaluations import UNWRAPPED, logged_names
from functional_rl.experiments.reports.likeness import Recorded, short_names, variants, varies
from functional_rl.experiments.reports.populations import Found
from functional_rl.run.fields import label
from functional_rl.run.options import OPTIONS
from functional_rl.run.outline import hashed
from functional_rl.run.store import folder
from functional_rl.run.store.folder import Json

UNNAMED = "unnamed environment"
# The metrics that a wrapper of rewards changes. None is the return.
_SHAPEABLE = (None, "score", "episode_return")
Described = Json


def has_eval_env(described: Described) -> bool:
    """The option is empty without one, and None where it was a Python object."""
    return bool(described["options"].get("eval_env", "") != "")


def record(described: Described, part: str) -> object:
    """How the agent, `env` or `eval_env` behaved on fixed inputs. None if the folder does not say."""
    return described.get("behaviour", {}).get(part)


def view(described: Described) -> str:
    """What a run puts around the environment that scores it, which belongs to its label."""
    options, recipe = described["options"], described["recipe"]
    has_state = bool(recipe) and STATE in (recipe["arguments"].get("critic_only") or ())
    wrappers = options.get("wrappers", []) if has_eval_env(described) else []
    return repr((options.get("frame_stack", 1), options.get("action_masks", False), has_state, wrappers))


def training_envs(descriptions: Sequence[Described]) -> list[str]:
    """Environments that were Python objects have one name, unless their outlines differ."""
    outlines = sorted(each["env_outline"] for each in descriptions if "env_outline" in each)
    # Format 2 spells out the arguments that format 3 hashes. They sort last, and make the better name.
    names = {hashed(outline): outline for outline in outlines}
    if len(names) < 2:
        names = {}
    return [str(x["env"] or names.get(hashed(x.get("env_outline", "")), UNNAMED)) for x in descriptions]


def task_names(runs: Sequence[Found], descriptions: Sequence[Described]) -> list[str]:
    """The environment that was evaluated in, with its arguments, its wrappers and any data set."""
    files = {
        each["dataset_checksum"]: Path(str(each.get("dataset") or "data set"))
        for each in descriptions
        if "dataset_checksum" in each
    }
    datasets = short_names(files)
    names = []
    for each, trained_in in zip(descriptions, training_envs(descriptions), strict=True):
        options, prefix = each["options"], "eval_" * has_eval_env(each)
        words = [options["eval_env"] or UNNAMED if prefix else trained_in]
        words += [label(options.get(prefix + name, ())) for name in ("env_kwargs", "wrappers")]
        words += [f"({datasets[each['dataset_checksum']]})"] if "dataset_checksum" in each else []
        names.append(" ".join(filter(None, words)))
    details = [_details(each) for each in descriptions]
    for key in sorted({key for own in details for key in own}):
        values = [own.get(key) for own in details]
        names = [
            f"{name} {key}={value}" if differs else name
            for name, value, differs in zip(names, values, varies(names, values), strict=True)
        ]
    scoring = [
        Recorded(run, name, record(each, "eval_env" if has_eval_env(each) else "env"), view(each))
        for run, name, each in zip(runs, names, descriptions, strict=True)
    ]
    return [f"{name} (as in {x})" if x else name for name, x in zip(names, variants(scoring), strict=True)]


def _details(described: Described) -> Json:
    """What changes a score, but is worth naming only where runs of one task differ in it."""
    cut = described["options"].get("eval_max_steps", OPTIONS["eval_max_steps"].default)
    constants = {} if has_eval_env(described) else described.get("env_settings", {})
    return {"eval_max_steps": cut, **{f"default {name}": f"{x:g}" for name, x in constants.items()}}


def training_differences(
    runs: Sequence[Found], descriptions: Sequence[Described], tasks: Sequence[str]
) -> list[dict[str, str]]:
    """For the label of a run that was scored in another environment, the one that it trained in."""
    found, training = [], []
    for run, each, env, task in zip(runs, descriptions, training_envs(descriptions), tasks, strict=True):
        options, is_apart = each["options"], has_eval_env(each)
        found.append({"trained_on": env} if is_apart and env not in (UNNAMED, options["eval_env"]) else {})
        key = task, env, label([options.get(name) for name in ("env_kwargs", "wrappers")])
        training.append(Recorded(run, key, record(each, "env") if is_apart else None, view(each)))
    likes = variants(training)
    return [x | ({"trained_as_in": like} if like else {}) for x, like in zip(found, likes, strict=True)]


def are_shaped(
    paths: Sequence[Path], descriptions: Sequence[Described], scored_on: Sequence[str], metric: str | None
) -> list[bool]:
    """Whether each run's values are sums of other rewards than the task's own."""
    if metric not in _SHAPEABLE:
        return [False] * len(paths)
    is_training = metric == "episode_return"
    logs = [folder.EVALUATIONS, *[folder.METRICS] * is_training]
    # A wrapper may have changed rewards in only some of a task's runs so far.
    seen = {task for x, task in zip(paths, scored_on, strict=True) if UNWRAPPED in logged_names(x, logs)}
    return [
        task in seen
        or (
            (is_training or Habits.of(each).has_former_defaults)
            and has_reward_wrapper(each, in_evaluation=not is_training)
        )
        for each, task in zip(descriptions, scored_on, strict=True)
    ]


def has_reward_wrapper(described: Described, *, in_evaluation: bool) -> bool:
    """Whether a wrapper is named as Gymnasium's are that change rewards, such as ClipReward."""
    options = described["options"]
    if in_evaluation and has_eval_env(described):
        words = options.get("eval_wrappers", ())
    else:
        words = [*options.get("wrappers", ()), *described.get("env_outline", "").split()]
    return any(word.endswith("Reward") and "=" not in word for word in words)
