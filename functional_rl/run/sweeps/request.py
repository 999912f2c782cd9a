"""`Request`: what a sweep was asked for, and the plan of each combination of its static settings."""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from functional_rl.envs.environments import EnvSource
from functional_rl.errors import InputError, check_count
from functional_rl.run import recipes
from functional_rl.run.options import OPTIONS
from functional_rl.run.plan import Plan, make_plan
from functional_rl.run.recipes import Recipe
from functional_rl.settings import check_names
from functional_rl.types import Agent

MOST_POPULATIONS = 1000
SHARED_OPTIONS = ("steps", "seeds", "first_seed", "device")
SOURCES = ("env", "dataset")

AgentSource = Agent | Recipe | Callable[..., Agent]


@dataclass(frozen=True)
class Request:
    """The arguments of `sweep` that decide its results. `options` includes `steps`."""

    agent: AgentSource
    env: EnvSource | None
    dataset: Any
    settings: Mapping[str, Any]
    static: Mapping[str, Sequence[Any]]
    options: Mapping[str, Any]

    @property
    def device(self) -> str:
        return str(self.options.get("device", "cpu"))

    def _agent_arguments(self) -> list[str]:
        if isinstance(self.agent, Recipe):
            return list(recipes.arguments(self.agent.algorithm))
        if isinstance(self.agent, Agent):
            return []
        if not callable(self.agent):
            raise InputError(
                f"expected an Agent, a Recipe or a function that makes an Agent, got {self.agent!r}"
            )
        parameters = inspect.signature(self.agent).parameters.values()
        names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            names += [name for name in self.static if name not in (*OPTIONS, *SOURCES)]
        return names

    def combinations(self) -> list[dict[str, Any]]:
        """Every combination of static settings, by name, so that the order they came in does not matter."""
        check_count("steps", self.options["steps"])
        known = {*self._agent_arguments(), *OPTIONS, *SOURCES}
        for name in self.static.keys() & (self.agent.settings if isinstance(self.agent, Agent) else ()):
            raise InputError(f"{name} is a numeric setting: pass settings={{{name!r}: [...]}}")
        check_names("static setting", self.static, known)
        fixed = [*self.options, *(name for name in SOURCES if getattr(self, name) is not None)]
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
        columns = [self.static[name] for name in names]
        return [dict(zip(names, values, strict=True)) for values in itertools.product(*columns)]

    def parts(self, chosen: Mapping[str, Any]) -> tuple[Agent | Recipe, Any, Any, dict[str, Any]]:
        """The agent, environment, data set and options of one combination."""
        sources = {name: chosen.get(name, getattr(self, name)) for name in SOURCES}
        names = self._agent_arguments()
        arguments = {name: x for name, x in {**chosen, **sources}.items() if name in names}
        options = {**self.options, **{n: x for n, x in chosen.items() if n not in (*names, *SOURCES)}}
        # When a feature is swept on and off, its own options apply where it is on.
        off = {name for name, x in chosen.items() if not x}
        options = {
            n: x for n, x in options.items() if n not in OPTIONS or OPTIONS[n].metadata["needs"] not in off
        }
        agent = self.agent
        if isinstance(agent, Recipe):
            agent = Recipe(agent.algorithm, {**agent.arguments, **arguments})
        elif not isinstance(agent, Agent):
            try:
                inspect.signature(agent).bind(**arguments)
            except TypeError as error:
                raise InputError(f"the agent's function takes its arguments from static=: {error}") from None
            agent = agent(**arguments)
        return agent, sources["env"], sources["dataset"], options

    def plan(self, chosen: Mapping[str, Any], **changes: Any) -> Plan:
        """The plan of one combination, with all of its members, and with `changes` to its options."""
        agent, env, dataset, options = self.parts(chosen)
        try:
            return make_plan(agent, env, dataset, dict(sorted(self.settings.items())), options | changes)
        except InputError as error:
            if str(error).startswith("unknown setting"):
                # The name that was meant may be a static one.
                numeric = make_plan(agent, env, dataset, {}, options | changes).agent.settings
                check_names(
                    "setting", self.settings, {*numeric, *self._agent_arguments(), *OPTIONS, *SOURCES}
                )
                for name in self.settings.keys() - numeric.keys():
                    raise InputError(f"{name} is a static setting: pass static={{{name!r}: [...]}}") from None
            raise

    def stored(self) -> dict[str, Any] | None:
        """The request as JSON values, or None if a part of it is a Python object."""
        plain = isinstance(self.env, str | None) and isinstance(self.dataset, str | Path | None)
        if not (plain and isinstance(self.agent, Recipe)):
            return None
        static = {name: list(self.static[name]) for name in sorted(self.static)}
        if "dataset" in static:
            static["dataset"] = [_located(x) for x in static["dataset"]]
        content = {
            **vars(self),
            "agent": self.agent._asdict(),
            "dataset": self.dataset and _located(self.dataset),
            "static": static,
        }
        return dict(json.loads(json.dumps(content, sort_keys=True, default=_plain)))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) else str(value)


def _located(dataset: str | Path) -> str:
    return str(Path(dataset).resolve() if Path(dataset).exists() else dataset)


def _check_values(name: str, values: Any) -> None:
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


def label(value: Any) -> str:
    """A static value as it is typed after its flag."""
    return " ".join(map(label, value)) if isinstance(value, list | tuple) else str(value)
