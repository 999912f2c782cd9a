"""A sweep's folder: sweep.json, the shards that were started there, and the merged eval.csv."""

import contextlib
import csv
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

from functional_rl import checkpoint
from functional_rl._base.errors import InputError
from functional_rl._migrate import FORMER_DEFAULTS, Habits, outlines_alone
from functional_rl.core.tree_settings import shown
from functional_rl.experiments.sweeps.layout import Group, Population, Shard, varied_settings
from functional_rl.experiments.sweeps.request import Request
from functional_rl.run import behaviour, credentials, recipes
from functional_rl.run.fields import as_json, label
from functional_rl.run.members import counted
from functional_rl.run.options import OPTIONS
from functional_rl.run.outline import hashed
from functional_rl.run.recipes import Recipe
from functional_rl.run.store import folder, tables, trust
from functional_rl.run.store.checkpoints import digest
from functional_rl.run.store.folder import Json

_SHARDS = "shards"
_LOCK_SECONDS = 120
_USUAL_COLUMNS = ("member", "seed", "step", "return", "return_std", "score")


def turn(out: Path) -> contextlib.AbstractContextManager[None]:
    """Make the folder, and wait until no other shard is writing its shared files."""
    return folder.locked(out, wait_seconds=_LOCK_SECONDS)


def read(out: Path) -> Json | None:
    """The content of sweep.json, or None in a folder that a sweep may start in."""
    if not (path := out / folder.SWEEP).exists():
        try:
            folder.check_unused(out)
            return None
        except InputError:
            # Another shard may have written it just now.
            if not path.exists():
                raise
    stored = folder.read_json(path)
    if stored.pop("checksum", None) != digest(stored):
        raise InputError(f"{path} is damaged or was edited: it does not match its checksum")
    return stored


def write(out: Path, content: Json) -> None:
    trust.remember(content)
    folder.write_json(out / folder.SWEEP, {**content, "checksum": digest(content)})


def describe(
    request: Request, groups: Sequence[Group], parts: list[int], populations: Sequence[Population]
) -> Json:
    """The content of a new sweep.json. Shards with the same `identity` belong together."""
    definitions = [group.definition for group in groups]
    return {
        "format": folder.FORMAT,
        "identity": digest([definitions, parts]),
        # The first length, and each that the sweep was extended to.
        "steps": [int(request.shared.options["steps"])],
        "request": request.stored(),
        "parts": parts,
        "definitions": definitions,
        "behaviour": [group.records for group in groups],
        "populations": [
            {"folder": p.folder, "static": p.static, "members": [m._asdict() for m in p.members]}
            for p in populations
        ],
    }


def as_begun(request: Request, stored: Json) -> Request:
    """The request, with the defaults that its sweep began with wherever they could be others now."""
    first, agent = stored["definitions"][0], request.shared.agent
    if isinstance(agent, Recipe) and agent.algorithm == first["algorithm"] and "decay_updates" in first:
        # Its default follows the steps.
        agent = agent._replace(arguments={"decay_updates": first["decay_updates"], **agent.arguments})
    habits = Habits.of(stored)
    defaults = {name: first.get(name, x) for name, x in FORMER_DEFAULTS.items() if habits.has_former_defaults}
    return request._replace(shared=request.shared._replace(agent=agent), habits=habits, defaults=defaults)


def check_same(out: Path, stored: Json, groups: Sequence[Group]) -> None:
    """Refuse to mix two sweeps, and name a difference."""
    refusal = f"{out} holds a different sweep: {{}}. Choose another output folder"
    if (count := len(stored["definitions"])) != len(groups):
        raise InputError(refusal.format(f"its static settings make {count} combinations, not {len(groups)}"))
    for earlier, group in zip(credentials.hidden(stored["definitions"]), groups, strict=True):
        algorithm = group.definition["algorithm"]
        fields = {**OPTIONS, **(recipes.arguments(algorithm) if algorithm else {})}
        old, new = (recipes.with_implied(algorithm, x) for x in (earlier, group.definition))
        for name in {**old, **new}:
            # An option or argument that is newer than the folder had its default there.
            default = FORMER_DEFAULTS.get(name, as_json(fields[name].default) if name in fields else None)
            if (was := old.get(name, default)) != (now := new.get(name)):
                raise InputError(refusal.format(f"its {name} is {was!r}, not {now!r}"))


def with_checked_code(out: Path, stored: Json, groups: Sequence[Group], allow_changes: bool) -> Json:
    """Refuse a sweep whose code has changed. Return the content to go on with."""
    if "behaviour" in stored:
        pairs = zip(stored["behaviour"], groups, strict=True)
        records = [behaviour.continued(old, x.records, out, allow_changes=allow_changes) for old, x in pairs]
        return {**stored, "behaviour": records}
    for old, group in zip(outlines_alone(stored), groups, strict=False):
        if not allow_changes:
            behaviour.check_outline(hashed(old), group.outline, out)
    return stored


def extended(out: Path, stored: Json, steps: int) -> Json:
    """The stored sweep, made `steps` long."""
    if steps == (planned := stored["steps"][-1]):
        return stored
    if steps < planned:
        raise InputError(f"{out} holds this sweep with {planned} steps; steps can be raised, not lowered")
    if any(definition["anneal_lr"] for definition in stored["definitions"]):
        raise InputError(f"{out} anneals its rate to 0 at step {planned}, so it cannot be extended")
    if not all(definition["checkpoint_every"] for definition in stored["definitions"]):
        raise InputError(f"{out} was trained with checkpoint_every 0, so it cannot be extended")
    return {**stored, "steps": [*stored["steps"], int(steps)]}


def note_shard(out: Path, shard: Shard) -> None:
    # A file each, so that copying shards' folders into one also merges the notes.
    (out / _SHARDS).mkdir(exist_ok=True)
    (out / _SHARDS / f"{shard.number}-of-{shard.total}").touch()


def started_shards(out: Path) -> list[Shard]:
    return [Shard.parse(p.name.replace("-of-", "/")) for p in sorted(out.glob(f"{_SHARDS}/[0-9]*-of-*[0-9]"))]


def merge_evaluations(out: Path, populations: Sequence[Population]) -> bool:
    """Write one eval.csv, with a column for each setting that varies. False if nothing was evaluated."""
    numeric = list(varied_settings(populations))
    rows: list[Json] = []
    for population in populations:
        if not (path := out / population.folder / folder.EVALUATIONS).exists():
            continue
        settings = {str(member.number): member.settings for member in population.members}
        static = {name: label(x) for name, x in population.static.items()}
        with path.open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                if (own := settings.get(row.get("member", ""))) is None or not (
                    row.get("step") or ""
                ).isdecimal():
                    raise InputError(f"{path} was changed: it has a row that this population did not write")
                # A row's own value comes first: population-based training changes it.
                rows.append(
                    row
                    | {name: row.get(name, shown(own[name]) if name in own else None) for name in numeric}
                    | tables.as_text(static)
                )
    if not rows:
        return False
    rows.sort(key=lambda row: (int(row["step"]), int(row["member"])))
    own_columns = dict.fromkeys(name for row in rows for name in row)
    varying = [*numeric, *populations[0].static]
    usual = [
        name for name in own_columns if name in _USUAL_COLUMNS or name in populations[0].members[0].settings
    ]
    # The columns of `info` come last, after all that a script may count on.
    columns = dict.fromkeys([*(name for name in usual if name not in varying), *varying, *own_columns])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    checkpoint.write_atomically(out / folder.EVALUATIONS, text.getvalue().encode())
    return True


def run_folders(top: Path, member: int | None = None) -> list[Path]:
    """The folder itself, or a sweep's populations that have started; with `member`, the one that holds it."""
    is_sweep = (top / folder.SWEEP).exists()
    content = folder.read_json(top / (folder.SWEEP if is_sweep else folder.DESCRIPTION))
    try:
        runs = (
            {top / Path(x["folder"]).name: x for x in content["populations"]} if is_sweep else {top: content}
        )
        numbers = {path: [int(x["number"]) for x in run["members"]] for path, run in runs.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the description in {top} is damaged: {error!r}") from None
    if not (wanted := [path for path, own in numbers.items() if member is None or member in own]):
        raise InputError(
            f"{top} has no member {member}, only {counted('member', itertools.chain(*numbers.values()))}"
        )
    if not (started := [path for path in wanted if (path / folder.DESCRIPTION).exists()]):
        whose = "every member" if member is None else f"member {member}"
        raise InputError(f"{whose} is in {wanted[0].name}, which has not run in {top}; try another shard")
    return started
