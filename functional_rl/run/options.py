"""`RunOptions`: how a run is carried out. Each field is also a flag of the command."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from functional_rl.errors import InputError, check_count
from functional_rl.settings import check_names
from functional_rl.types import Agent

_ONLINE = ("replay", "rollouts")


def _option(default: Any, help: str, *, minimum: int = 1, loops: tuple[str, ...] = ()) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum, "loops": loops})


@dataclass(frozen=True)
class RunOptions:
    """The keyword options of `frl.train`. An agent's `run_defaults` replace the defaults here."""

    steps: int = _option(0, "environment steps of one member; gradient updates when offline")
    seeds: int = _option(1, "the number of seeds")
    first_seed: int = _option(0, "the first seed", minimum=0)
    device: str = _option("cpu", "cpu, cuda or cuda:N")
    jit: bool = _option(True, "compile the update; turn it off for a debugger")
    eval_every: int = _option(5000, "steps between evaluations")
    eval_episodes: int = _option(10, "episodes in each evaluation")
    log_every: int = _option(1000, "steps between rows of metrics.csv")
    num_envs: int = _option(1, "environments per member", loops=_ONLINE)
    env_workers: bool = _option(False, "run each environment in its own process", loops=_ONLINE)
    batch_size: int = _option(256, "rows in each update")
    warmup: int = _option(
        1000, "steps of uniformly random actions before the first update", minimum=0, loops=("replay",)
    )
    utd: float = _option(1.0, "critic updates per environment step", loops=("replay",))
    replay_size: int = _option(1_000_000, "rows of replay per member", minimum=2, loops=("replay",))
    replay_dir: str = _option("", "keep the replay in memory-mapped files in this folder", loops=("replay",))
    n_step: int = _option(1, "steps of reward in each target", loops=("replay",))
    prioritized: bool = _option(False, "sample by TD error", loops=("replay",))
    priority_alpha: float = _option(0.6, "the exponent of priorities", loops=("replay",))
    priority_beta: float = _option(
        0.4, "the exponent of importance weights, which rises to 1 at the last step", loops=("replay",)
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                check_count(field.name, value, field.metadata["minimum"])
            elif not isinstance(value, int | float if field.type is float else field.type):  # type: ignore[arg-type]
                raise InputError(f"{field.name} must be a {field.type.__name__}, got {value!r}")  # type: ignore[union-attr]
        if not 0 < self.utd < math.inf:
            raise InputError(f"utd must be above 0, got {self.utd}")
        _check_device(self.device)


def resolve_options(agent: Agent, given: Mapping[str, Any]) -> RunOptions:
    """Check the given options against the agent's kind of loop, and fill in the rest."""
    fields = {field.name: field for field in dataclasses.fields(RunOptions)}
    for name in given.keys() & agent.settings.keys():
        raise InputError(f"{name} is a numeric setting: pass settings={{{name!r}: ...}}")
    check_names("option", given, fields)
    for name in given:
        if (loops := fields[name].metadata["loops"]) and agent.learns_from not in loops:
            raise InputError(f"{name} does not apply to an agent that learns from {agent.learns_from}")
    for name in given.keys() & {"priority_alpha", "priority_beta"}:
        if not given.get("prioritized"):
            raise InputError(f"{name} has no effect without prioritized")
    plain = {name: str(x) if name in ("device", "replay_dir") else x for name, x in given.items()}
    return RunOptions(**{**agent.run_defaults, **plain})


def _check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise InputError(f"device must be cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name} is not available: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA GPUs"
        )
