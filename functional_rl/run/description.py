"""`Description`: all that defines a run, as it was given to `train` or as run.json holds it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from functional_rl._base.errors import InputError
from functional_rl._migrate import FORMER_DEFAULTS
from functional_rl.data import Dataset
from functional_rl.envs.host.sources import EnvSource
from functional_rl.run import credentials
from functional_rl.run.members import Member, Settings
from functional_rl.run.recipes import Recipe, with_implied
from functional_rl.run.store import folder
from functional_rl.run.store import trust as trusting
from functional_rl.run.store.folder import Json


class Description(NamedTuple):
    """It is plain data, unless the user gave a Python object. `make_plan` builds what it describes.

    A new run's members follow from `settings`. A run that exists lists its `members`, and every option.
    """

    agent: Any
    env: EnvSource | None
    dataset: Dataset | str | Path | None
    settings: Settings
    options: Mapping[str, Any]
    members: list[Member] | None = None

    @property
    def arguments(self) -> dict[str, object]:
        """The parts that may hold credentials."""
        return {"recipe": self.agent.arguments if isinstance(self.agent, Recipe) else {}, **self.options}


def read_description(
    out: Path,
    changes: Mapping[str, object],
    *,
    trust: bool = False,
    env_kwargs: Mapping[str, object] | None = None,
    **given: Any,
) -> tuple[Description, Json]:
    """The description in a run's folder, with `changes` to its options, and its JSON.

    Python objects must be `given` again, and credentials in `env_kwargs`. None stands for not given.
    """
    stored = folder.read_json(out / folder.DESCRIPTION)
    given, changes = ({name: x for name, x in own.items() if x is not None} for own in (given, changes))
    try:
        # Each is None if it was a Python object, and absent if the run had none.
        parts: Json = {"agent": stored["recipe"] and Recipe(**stored["recipe"])._asdict()}
        parts |= {"env": stored["env"]} if stored["evaluated"] or "dataset_checksum" not in stored else {}
        parts |= {"dataset": stored["dataset"]} if "dataset_checksum" in stored else {}
        first, *others = (Member(**member) for member in stored["members"])
        options = {**FORMER_DEFAULTS, **stored["options"]}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{out / folder.DESCRIPTION} is damaged: {error!r}") from None
    if changes.get("eval_env") == "":
        options |= {"eval_env_kwargs": {}, "eval_wrappers": []}
    parts = {name: x for name, x in parts.items() if name not in given}
    options = {name: x for name, x in options.items() if name not in changes}
    if not trust:
        trusting.require(out, stored, [parts, options])
    if isinstance(given.get("agent"), Recipe) and stored["recipe"] and not _is_stored(given["agent"], stored):
        raise InputError(f"{out} was trained with another recipe: {credentials.hidden(stored['recipe'])}")
    parts, options = credentials.given_again([parts, options], env_kwargs or {}, out, stored)
    for name, value in {**parts, **options}.items():
        if value is None:
            raise InputError(
                f"{out} was trained with a Python object as its {name}; pass it again, as {name}="
            )
    if "agent" in parts:
        parts["agent"] = Recipe(**parts["agent"])
    found = Description(None, None, None, {}, options | changes, [first, *others])
    return found._replace(**parts, **given), stored


def located(dataset: str | Path) -> str:
    """A data set's path from anywhere, or its id."""
    return str(Path(dataset).resolve() if dataset and Path(dataset).exists() else dataset)


def _is_stored(recipe: Recipe, stored: Json) -> bool:
    """The stored recipe is looked up only if it has the given one's name, since that imports it."""
    own, other = recipe.resolved(), Recipe(**stored["recipe"])
    if own.algorithm != other.algorithm:
        return False
    other = other._replace(arguments={**other.arguments, **_credentials_of(own)}).resolved()
    given, kept = (folder.to_json(with_implied(*x), sort_keys=True) for x in (own, other))
    return given == kept


def _credentials_of(recipe: Recipe) -> dict[str, object]:
    return {name: x for name, x in recipe.arguments.items() if credentials.is_credential(name, x)}
