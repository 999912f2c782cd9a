"""Names the task that each run was scored on, so that unlike tasks get unlike names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from functional_rl.reports.likeness import short_names, variants, varies
from functional_rl.run.fields import label
from functional_rl.run.options import OPTIONS

UNNAMED = "unnamed environment"
Described = Mapping[str, Any]


def has_eval_env(described: Described) -> bool:
    """The option is empty without one, and None where it was a Python object."""
    return bool(described["options"].get("eval_env", "") != "")


def record(described: Described, part: str) -> Any:
    """How the agent, `env` or `eval_env` behaved on fixed inputs. None if the folder does not say."""
    return described.get("behaviour", {}).get(part)


def training_envs(descriptions: Sequence[Described]) -> list[str]:
    """Environments that were Python objects have one name, unless their outlines differ."""
    are_alike = len({each["env_outline"] for each in descriptions if "env_outline" in each}) < 2
    return [
        str(each["env"] or (UNNAMED if are_alike else each.get("env_outline", UNNAMED)))
        for each in descriptions
    ]


def task_names(paths: Sequence[Path], descriptions: Sequence[Described]) -> list[str]:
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
    records = [record(each, "eval_env" if has_eval_env(each) else "env") for each in descriptions]
    return [
        f"{name} (as in {like})" if like else name
        for name, like in zip(names, variants(names, records, paths), strict=True)
    ]


def _details(described: Described) -> dict[str, Any]:
    """What changes a score, but is worth naming only where runs of one task differ in it."""
    cut = described["options"].get("eval_max_steps", OPTIONS["eval_max_steps"].default)
    constants = {} if has_eval_env(described) else described.get("env_settings", {})
    return {"eval_max_steps": cut, **{f"default {name}": f"{x:g}" for name, x in constants.items()}}


def has_reward_wrapper(described: Described, *, in_evaluation: bool) -> bool:
    """Whether a wrapper is named as Gymnasium's are that change rewards, such as ClipReward."""
    options = described["options"]
    if in_evaluation and has_eval_env(described):
        words = options.get("eval_wrappers", ())
    else:
        words = [*options.get("wrappers", ()), *described.get("env_outline", "").split()]
    return any(word.endswith("Reward") and "=" not in word for word in words)
