"""`Request`: a sweep as one description, and the static settings that make a list of them."""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from functional_rl._base.errors import InputError, check_count
from functional_rl._migrate import Habits
from functional_rl.core.agent import Agent
from functional_rl.core.settings import check_names
from functional_rl.run import recipes
from functional_rl.run.credentials import Vault
from functional_rl.run.description import Description, located
from functional_rl.run.fields import is_object
from functional_rl.run.options import OPTIONS, SOURCES
from functional_rl.run.plan import Plan
from functional_rl.run.plan_building import make_plan
from functional_rl.run.recipes import Recipe
from functional_rl.run.store.folder import Json

MOST_POPULATIONS = 1000
SHARED_OPTIONS = ("steps", "seeds", "first_seed", "device")

AgentSource = Agent | Recipe | Callable[..., Agent]


class Request(NamedTuple):
    """What decides a sweep's results. The agent in `shared` may also be a function that makes one."""

    shared: Description
    static: Mapping[str, Sequence[Any]]
    # Of a sweep that has begun: its folder's habits, and the options whose defaults were others then.
    habits: Habits | None = None
    defaults: Mapping[str, object] = {}

    @property
    def device(self) -> str:
        return str(self.shared.options.get("device", "cpu"))

    def _agent_arguments(self) -> list[str]:
        if isinstance(agent := self.shared.agent, Recipe):
            return list(recipes.arguments(agent.algorithm))
        if isinstance(agent, Agent):
            return []
        if not callable(agent):
            raise InputError(f"expected an Agent, a Recipe or a function that makes an Agent, got {agent!r}")
        parameters = inspect.signature(agent).parameters.values()
        names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            names += [name for name in self.static if name not in (*OPTIONS, *SOURCES)]
        return names

    def combinations(self) -> list[dict[str, object]]:
        """Every combination of static settings, by name, so that the order they came in does not matter.

        Credentials are placeholders there, since combinations are printed and stored.
        """
        shared = self.shared
        check_count("steps", shared.options["steps"])
        for name in self.static.keys() & (shared.agent.settings if isinstance(shared.agent, Agent) else ()):
            raise InputError(f"{name} is a numeric setting: pass settings={{{name!r}: [...]}}")
        check_names("static setting", self.static, [*self._agent_arguments(), *OPTIONS, *SOURCES])
        fixed = [*shared.options, *(name for name in SOURCES if getattr(shared, name) is not None)]
        for name, values in self.static.items():
            if name in SHARED_OPTIONS:
                raise InputError(f"{name} takes one value for the whole sweep")
            if name in fixed:
                raise InputError(f"{name} is given twice: on its own, and as a static setting")
            _check_values(name, values)
        if (count := math.prod(map(len, self.static.values()))) > MOST_POPULATIONS:
            raise InputError(
                f"the static settings make {count:,} populations; the limit is {MOST_POPULATIONS:,}"
            )
        names = sorted(self.static)
        static = Vault().hide(self.static)
        columns = [static[name] for name in names]
        return [dict(zip(names, values, strict=True)) for values in itertools.product(*columns)]

    def description(self, chosen: Mapping[str, object], **changes: object) -> Description:
        """The run of one combination, with all of its members, and with `changes` to its options."""
        vault = Vault()
        vault.hide(self.static)
        chosen = vault.reveal(chosen)
        sources = {name: chosen.get(name, getattr(self.shared, name)) for name in SOURCES}
        agent, names = self.shared.agent, self._agent_arguments()
        arguments = {name: x for name, x in {**chosen, **sources}.items() if name in names}
        options = {**self.shared.options, **{n: x for n, x in chosen.items() if n not in (*names, *SOURCES)}}
        # When a feature is swept on and off, its own options apply where it is on.
        off = {name for name, x in chosen.items() if not x}
        options = {n: x for n, x in options.items() if n not in OPTIONS or OPTIONS[n].needs not in off}
        if isinstance(agent, Recipe):
            agent = Recipe(agent.algorithm, {**agent.arguments, **arguments})
        elif not isinstance(agent, Agent):
            try:
                inspect.signature(agent).bind(**arguments)
            except TypeError as error:
                raise InputError(f"the agent's function takes its arguments from static=: {error}") from None
            agent = agent(**arguments)
        if isinstance(settings := self.shared.settings, Mapping):
            settings = dict(sorted(settings.items()))
        options = {**self.defaults, **options, **changes}
        return Description(agent, **sources, settings=settings, options=options)

    def plan(self, chosen: Mapping[str, object], **changes: object) -> Plan:
        names = [*self._agent_arguments(), *OPTIONS, *SOURCES]
        return make_plan(self.description(chosen, **changes), names, habits=self.habits)

    def stored(self) -> Json | None:
        """The request as JSON values, or None if a part of it is a Python object."""
        agent, env, dataset, settings, options, _ = self.shared
        if not (
            isinstance(agent, Recipe)
            and isinstance(env, str | None)
            and isinstance(dataset, str | Path | None)
        ):
            return None
        if any(map(is_object, options.values())):
            return None
        options = {n: located(x) if n == "init_from" else x for n, x in options.items()}
        static = {
            n: list(map(located, x) if n in ("dataset", "init_from") else x) for n, x in self.static.items()
        }
        content: Json = {"agent": agent._asdict(), "env": env, "dataset": dataset and located(dataset)}
        content |= {"settings": settings, "options": options, "static": static}
        content, vault = json.loads(json.dumps(content, sort_keys=True, default=_plain)), Vault()
        return {**content, **{name: vault.hide(content[name]) for name in ("static", "options", "agent")}}


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) else str(value)


def _check_values(name: str, values: object) -> None:
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"the static setting {name} needs a list of one or more values, got {values!r}")
    try:
        distinct = set(map(json.dumps, values))
    except TypeError:
        raise InputError(
            f"the values of {name} are stored as JSON, so they must be numbers, text, booleans or lists; "
            "sweep over names, and look them up in the agent's function"
        ) from None
    if len(distinct) < len(values):
        raise InputError(f"{name} needs distinct values, got {list(values)}")
