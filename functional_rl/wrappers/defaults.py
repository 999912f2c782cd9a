"""An agent with other defaults."""

import dataclasses
from collections.abc import Mapping

from functional_rl.core.agent import Agent
from functional_rl.core.settings import check_names


def with_defaults(agent: Agent, *, run: Mapping[str, object] | None = None, **values: float) -> Agent:
    """Change the defaults of numeric settings, and with `run`, of the options of `frl.train`."""
    check_names("setting", values, agent.settings)
    return dataclasses.replace(
        agent,
        init=lambda key, **given: agent.init(key, **values | given),
        settings={
            n: dataclasses.replace(x, default=values.get(n, x.default)) for n, x in agent.settings.items()
        },
        run_defaults={**agent.run_defaults, **(run or {})},
    )
