"""Reads run.json for a report, as data alone."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from functional_rl._base.errors import InputError
from functional_rl.experiments.reports import tasks as task_of
from functional_rl.experiments.reports.populations import Found
from functional_rl.run.credentials import hidden, is_credential
from functional_rl.run.store import folder
from functional_rl.run.store.folder import Json


@contextlib.contextmanager
def blaming_description(run: Path) -> Iterator[None]:
    """Turn a missing or misshapen entry into an error that names the file."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{run / folder.DESCRIPTION} is damaged: {error!r}") from None


def read_described(run: Found) -> Json:
    """run.json without the credentials that earlier formats kept."""
    stored = folder.read_json(run.path / folder.DESCRIPTION)
    with blaming_description(run.path):
        named = {name: x for name, x in stored.items() if name not in ("behaviour", "members")}
        if "env_outline" in named:
            # A value there may hold spaces, as in "Bearer ...".
            words = re.split(r" (?=\w+=)", named["env_outline"])
            named["env_outline"] = " ".join(x for x in words if not is_credential(*x.partition("=")[::2]))
        # Placeholders are numbered, and their numbers must not tell two runs apart.
        described: Json = stored | json.loads(re.sub(r"<hidden:\w+>", "<hidden>", json.dumps(hidden(named))))
        # Alone first, so that damage is blamed on its own folder.
        task_of.task_names([run], [described])
        task_of.has_reward_wrapper(described, in_evaluation=False)
    return described
