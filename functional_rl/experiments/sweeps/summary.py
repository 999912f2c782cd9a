"""Prints a sweep's plan."""

from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from functional_rl.experiments.sweeps.jobs import Job
from functional_rl.experiments.sweeps.layout import Group, varied_settings
from functional_rl.run.credentials import hidden
from functional_rl.run.fields import is_object, label
from functional_rl.run.members import names_in
from functional_rl.run.recipes import Recipe


def show_plan(console: Console, groups: Sequence[Group], jobs: Sequence[Job], own: Sequence[Job]) -> None:
    """What all populations share, then a row for each. `own` are the jobs of this shard."""
    request, definition = jobs[0].request.shared, groups[0].definition
    populations = [job.population for job in jobs]
    shared = {
        "algorithm": definition["algorithm"],
        "env": request.env if isinstance(request.env, str) else None,
        "dataset": request.dataset if isinstance(request.dataset, str) else None,
        **(request.agent.arguments if isinstance(request.agent, Recipe) else {}),
        **{name: x for name, x in request.options.items() if not is_object(x)},
        **{name: definition[name] for name in names_in(request.settings)},
        **varied_settings(populations),
    }
    lines = [f"{name} {label(x)}" for name, x in sorted(hidden(shared).items()) if x is not None]
    console.print("Sweep: " + ", ".join(lines), soft_wrap=True)
    names = ("population", *groups[0].static, "members", "memory", "status")
    table = Table(*(Column(Text(name), overflow="fold") for name in names))
    mine = {job.population.folder for job in own}
    for job, population in zip(jobs, populations, strict=True):
        first, last = population.members[0].number, population.members[-1].number
        status = "started" if job.path.exists() else "to run"
        cells = (
            population.folder,
            *map(label, hidden(population.static).values()),
            str(first) if first == last else f"{first}-{last}",
            decimal(population.memory),
            "finished" if job.finished() else status if population.folder in mine else "other shard",
        )
        table.add_row(*map(Text, cells))
    console.print(table)
    count = sum(len(population.members) for population in populations)
    split = ", split to fit in memory" if len(jobs) > len(groups) else ""
    console.print(f"Members: {count:,}. Populations: {len(jobs):,}{split}.")
