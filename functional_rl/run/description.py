"""`Description`: all that defines a run, as it was given to `train` or as run.json holds it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from functional_rl.errors import InputError
from functional_rl.run.members import Member
from functional_rl.run.recipes import Recipe
from functional_rl.run.store import folder


class Description(NamedTuple):
    """It is plain data, unless the user gave a Python object. `make_plan` builds what it describes.

    A new run's members follow from `settings`. A run that exists lists its `members`, and every option.
    """

    agent: Any
    env: Any
    dataset: Any
    settings: Any
    options: Mapping[str, Any]
    members: list[Member] | None = None


def read_description(out: Path, **given: Any) -> tuple[Description, dict[str, Any]]:
    """The description in a run's folder, and its JSON. Python objects must be `given` again."""
    stored = folder.read_json(out / folder.DESCRIPTION)
    try:
        # Each is None if it was a Python object, and absent if the run had none.
        parts: dict[str, Any] = {"agent": stored["recipe"] and Recipe(**stored["recipe"])}
        parts |= {"env": stored["env"]} if stored["evaluated"] or "dataset_checksum" not in stored else {}
        parts |= {"dataset": stored["dataset"]} if "dataset_checksum" in stored else {}
        first, *others = (Member(**member) for member in stored["members"])
        found = Description(None, None, None, {}, dict(stored["options"]), [first, *others])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{out / folder.DESCRIPTION} is damaged: {error!r}") from None
    agent, recipe = given.get("agent"), parts["agent"]
    if recipe and isinstance(agent, Recipe) and _as_stored(agent) != _as_stored(recipe):
        raise InputError(f"{out} was trained with another recipe: {stored['recipe']}")
    parts |= {name: x for name, x in given.items() if x is not None}
    for name in (name for name, x in parts.items() if x is None):
        raise InputError(f"{out} was trained with a Python object as its {name}; pass it again, as {name}=")
    return found._replace(**parts), stored


def located(dataset: str | Path) -> str:
    """A data set's path from anywhere, or its id."""
    return str(Path(dataset).resolve() if dataset and Path(dataset).exists() else dataset)


def _as_stored(recipe: Recipe) -> str:
    return folder.to_json(recipe.resolved(), sort_keys=True)
