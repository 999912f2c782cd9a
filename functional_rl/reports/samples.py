"""`Sample`: one independent run of one configuration on one task, as read from its folder."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from functional_rl.agents import RECIPES
from functional_rl.errors import InputError
from functional_rl.reports.evaluations import History, logged_names, read_evaluations, read_metric
from functional_rl.reports.populations import Found
from functional_rl.run import recipes
from functional_rl.run.fields import fits, label
from functional_rl.run.members import Member, counted
from functional_rl.run.options import OPTIONS
from functional_rl.run.store import folder
from functional_rl.settings import check_names

_NEUTRAL = {name for name, field in OPTIONS.items() if field.neutral}
# These follow from the task, unless one task was run with several values.
_PER_TASK = ("steps", "target_entropy")
_UNNAMED = "unnamed environment"


class Sample(NamedTuple):
    """One member or, under population-based training, all members of a run."""

    path: Path
    algorithm: str
    configuration: dict[str, str]
    task: str
    members: list[Member]
    histories: list[History]

    @property
    def seeds(self) -> list[int]:
        return sorted({member.seed for member in self.members})

    @property
    def steps(self) -> set[int]:
        """The steps at which every member was evaluated."""
        return set.intersection(*map(set, self.histories))


def read_samples(
    runs: Sequence[Found],
    names: Sequence[str] | None,
    tasks: Sequence[str] | None,
    metric: str | None,
    notes: list[str],
) -> list[Sample]:
    """Every sample with an evaluation. What is absent, unfinished or diverged goes into `notes`."""
    descriptions = [folder.read_json(run.path / folder.DESCRIPTION) for run in runs]
    families = _short_names({run.family.resolve(): run.family for run in runs})
    datasets = _short_names(
        {
            each["dataset_checksum"]: Path(str(each.get("dataset") or "data set"))
            for each in descriptions
            if "dataset_checksum" in each
        }
    )
    # Environments that were Python objects are one task, unless their outlines differ.
    are_alike = len({each["env_outline"] for each in descriptions if "env_outline" in each}) < 2
    if metric:
        check_names("metric", [metric], set().union(*(logged_names(run.path) for run in runs)))
    samples = []
    for run, described in zip(runs, descriptions, strict=True):
        try:
            recipe, options = described["recipe"], described["options"]
            members = [Member(**member) for member in described["members"]]
            algorithm = recipe["algorithm"] if recipe else families[run.family.resolve()]
            task = _task(described, _UNNAMED if are_alike else described.get("env_outline", _UNNAMED))
            if "dataset_checksum" in described:
                task = f"{task} ({datasets[described['dataset_checksum']]})"
            swept = {name: x for name, x in run.static.items() if name not in {*_NEUTRAL, "env", "dataset"}}
            static = _learning_options(options, described["first_steps"])
            static |= _arguments(recipe) if recipe else swept
            if options.get("eval_env", "") == "":
                static |= dict.fromkeys(("env_kwargs", "wrappers"), "none")  # They belong to the task.
            elif described["env"] not in (None, options["eval_env"]):
                static["trained_on"] = described["env"]
            groups = [members] if options.get("pbt_every") else [[member] for member in members]
            configurations = [_configuration(static, group) for group in groups]
            seeds, planned = {m.number: m.seed for m in members}, int(options["steps"])
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{run.path / folder.DESCRIPTION} is damaged: {error!r}") from None
        if not (is_evaluated := described.get("evaluated", True)) and not metric:
            notes.append(f"{run.path} was trained without an environment, so it has no returns.")
            continue
        histories = read_evaluations(run.path / folder.EVALUATIONS, seeds, notes)
        notes += _troubles(run.path, histories, seeds, planned) if is_evaluated else []
        if metric:
            if (found := read_metric(run.path, metric, seeds, notes)) is None:
                notes.append(f"{run.path} is left out: it logs no {metric}.")
                continue
            histories = found
        if options.get("pbt_every"):
            notes.append(f"{run.path} used PBT, so it is one run: the mean of its {len(members)} members.")
        algorithm = _printable(names[run.argument] if names else algorithm)
        task = _printable(tasks[run.argument] if tasks else task)
        for group, configuration in zip(groups, configurations, strict=True):
            own, own_task = [histories[member.number] for member in group], task
            # A pure environment's constants belong to the task, if that is where the member was scored.
            for name, usual in (
                described.get("env_settings", {}).items() if options.get("eval_env") == "" else ()
            ):
                if (value := configuration.pop(name)) != _text(float(usual)):
                    own_task += f" {name}={value}"
            samples.append(Sample(run.path, algorithm, configuration, own_task, group, own))
    if len({sample.path for sample in samples if sample.task == _UNNAMED}) > 1:
        notes.append("Environments that were Python objects are taken to be one task; name them with tasks.")
    for name in _PER_TASK:
        _forget_unless_varied(name, samples)
    return [sample for sample in samples if sample.steps]


def _arguments(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that is newer than the folder had its default there. No user's module is imported."""
    known = recipes.arguments(recipe["algorithm"]) if recipe["algorithm"] in RECIPES else {}
    return {**{name: x.default for name, x in known.items() if x.default is not None}, **recipe["arguments"]}


def _task(described: Mapping[str, Any], unnamed: str) -> str:
    """The environment that was evaluated in, with its arguments and wrappers."""
    options = described["options"]
    prefix = "" if options.get("eval_env", "") == "" else "eval_"
    name = options["eval_env"] or _UNNAMED if prefix else described["env"] or unnamed
    return " ".join(
        filter(None, (name, *(label(options.get(prefix + x, ())) for x in ("env_kwargs", "wrappers"))))
    )


def _forget_unless_varied(name: str, samples: Sequence[Sample]) -> None:
    values = {(x.algorithm, x.task, x.configuration[name]) for x in samples if name in x.configuration}
    counts = collections.Counter((algorithm, task) for algorithm, task, _ in values)
    varied = {algorithm for (algorithm, _), count in counts.items() if count > 1}
    for sample in samples:
        if sample.algorithm not in varied:
            sample.configuration.pop(name, None)


def _short_names(paths: Mapping[Any, Path]) -> dict[Any, str]:
    """The last part of each path, or as much more as tells them apart."""
    names = {key: path.resolve().name for key, path in paths.items()}
    for longer in (lambda key: str(paths[key]), lambda key: f"{paths[key]} #{key}"):
        counts = collections.Counter(names.values())
        names = {key: name if counts[name] == 1 else longer(key) for key, name in names.items()}  # type: ignore[no-untyped-call]
    return names


def _printable(name: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def _learning_options(stored: Mapping[str, Any], first_steps: int) -> dict[str, Any]:
    options = {name: field.default for name, field in OPTIONS.items()} | dict(stored)
    idle = {name for name, x in OPTIONS.items() if x.needs and not options[x.needs]}
    kept = {name: value for name, value in options.items() if name not in _NEUTRAL | idle}
    if options["anneal_lr"] or options["prioritized"]:  # Their schedules span the run before any extension.
        kept["steps"] = first_steps
    return kept


def _configuration(static: Mapping[str, Any], members: Sequence[Member]) -> dict[str, str]:
    found = {name: _text(value) for name, value in static.items()}
    for name in members[0].settings:
        found[name] = ",".join(map(_text, sorted({member.settings[name] for member in members})))
    if static["pbt_every"]:
        found["members"] = str(len(members))
    return {_printable(name): _printable(value) for name, value in found.items()}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return (
            "x".join(map(_text, value)) if fits(list, value) else label(value).replace(" ", ",")
        ) or "none"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _troubles(
    path: Path, histories: Mapping[int, History], seeds: Mapping[int, int], planned: int
) -> Iterable[str]:
    reached = collections.defaultdict(list)
    for member, history in histories.items():
        reached[max(history, default=0)].append(member)
        if lost := [step for step, row in history.items() if not math.isfinite(row["return"])]:
            yield f"{path}: member {member} (seed {seeds[member]}) diverged by step {min(lost)}."
    for step, members in sorted(reached.items()):
        if step < planned:
            how_far = f"reached step {step} of {planned}" if step else "had no evaluation to count"
            yield f"{path} is unfinished: {counted('member', members)} {how_far}."
