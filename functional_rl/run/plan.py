"""`Plan`: the agent, environments, data and members that a description stands for."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import warnings
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import functional_rl
from functional_rl import tree
from functional_rl.agents import normalize_observations, normalize_rewards, with_bfloat16
from functional_rl.data import Dataset, load_dataset
from functional_rl.data.columns import fitted, fitted_actions
from functional_rl.envs.environments import EnvSource, make, spaces_of
from functional_rl.envs.groups import Array
from functional_rl.errors import InputError, check_count
from functional_rl.run import tensorboard
from functional_rl.run.description import Description, located, read_description
from functional_rl.run.members import Member, grid, varied
from functional_rl.run.options import RunOptions, check_options, resolve_options
from functional_rl.run.recipes import Recipe
from functional_rl.settings import check_names
from functional_rl.transforms.evolution import check_round
from functional_rl.transforms.population import population
from functional_rl.tree import Tree
from functional_rl.types import Agent

_PACKAGES = ("torch", "torchopt", "optree", "gymnasium", "numpy")


@dataclass(frozen=True)
class Plan:
    """`agent` and `env` already include what the options add. `sources` says in JSON where they came from."""

    agent: Agent
    env: EnvSource | None
    dataset: Dataset | None
    spaces: tuple[gym.Space[Any], gym.Space[Any]]
    options: RunOptions
    members: list[Member]
    sources: dict[str, Any]

    @property
    def evolved(self) -> list[str]:
        """The settings that population-based training changes."""
        if not self.options.pbt_every:
            return []
        return self.options.pbt_settings.replace(",", " ").split() or varied(self.members) or ["lr"]

    def initial_state(self, keys: Tensor) -> Tree:
        """The population's state before any update."""
        columns = {name: [m.settings[name] for m in self.members] for name in self.agent.settings}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is unusually high")  # The grid has said so.
            return population(self.agent).init(keys, **columns)

    def normalized(self, returns: Array) -> Array | None:
        """Returns as scores, from 0 to 100 between the data set's reference scores, if it has them."""
        if self.dataset is None or self.dataset.reference_scores is None:
            return None
        low, high = self.dataset.reference_scores
        return 100 * (returns - low) / (high - low)

    def describe(self) -> dict[str, Any]:
        """The content of run.json."""
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        return {
            **self.sources,
            "options": dataclasses.asdict(self.options),
            "members": [member._asdict() for member in self.members],
            "threads": torch.get_num_threads(),
            "versions": {
                "functional-rl": functional_rl.__version__,
                "python": platform.python_version(),
                **versions,
            },
        }


def make_plan(description: Description, static: Collection[str] = ()) -> Plan:
    """Check a description, and build its parts. `static` are the other names that a sweep may vary."""
    agent, env, dataset, settings, options, members = description
    if not isinstance(agent, Agent | Recipe):
        raise InputError(f"expected an Agent, such as frl.agents.td3(...), got {agent!r}")
    if env is None and dataset is None:
        raise InputError("training needs an environment (--env), or a data set (--dataset) when offline")
    sources = {"env": env if isinstance(env, str) else None, "evaluated": env is not None, "dataset": None}
    spaces: Any = (None, None)
    num_envs = 0
    if env is not None:
        if (frames := options.get("frame_stack", 1)) != 1:
            env = functools.partial(_stacking_frames, env, frames)
        with contextlib.closing(make(env)) as probe:
            spaces, num_envs = spaces_of(probe), getattr(probe, "num_envs", 0)
    if isinstance(dataset, str | Path):
        sources["dataset"] = located(dataset)
    if dataset is not None:
        if not isinstance(dataset, Dataset):
            dataset = load_dataset(dataset, *spaces)
        elif env is not None:
            _check_fits(dataset, *spaces)
        spaces = (dataset.observation_space, dataset.action_space) if env is None else spaces
        sources["dataset_checksum"] = _checksum(dataset)  # type: ignore[assignment]
    recipe = agent.resolved()._asdict() if isinstance(agent, Recipe) else None
    built = agent.build(*spaces) if isinstance(agent, Recipe) else agent
    if (built.learns_from == "dataset") != (dataset is not None):
        need = "needs a data set (--dataset)" if dataset is None else "takes no data set"
        raise InputError(f"an agent that learns from {built.learns_from} {need}")
    if env is not None and not _same_actions(built.action_space, spaces[1]):
        raise InputError(f"the agent acts in {built.action_space}, but the environment in {spaces[1]}")
    if members is None:
        check_options(built, options)
    run = resolve_options(built, options)
    if run.bfloat16:
        built = with_bfloat16(built)
    if run.normalize_observations:
        built = normalize_observations(built, spaces[0])
    if run.normalize_rewards and built.learns_from == "rollouts":
        built = normalize_rewards(built, num_envs or run.num_envs)
    plan = Plan(built, env, dataset, spaces, run, members or [], {"recipe": recipe, **sources})
    if members is None:
        check_names("setting", settings, {*built.settings, *static})
        for name in settings.keys() - built.settings.keys():
            raise InputError(f"{name} is a static setting: pass static={{{name!r}: [...]}}")
        plan.members.extend(grid(built.settings, settings, range(run.first_seed, run.first_seed + run.seeds)))
        _check_can_start(plan, num_envs or run.num_envs)
    return plan


def stored_plan(out: Path, changes: Mapping[str, Any], **given: Any) -> tuple[Plan, dict[str, Any]]:
    """The plan in a run's folder, with `changes` to its options, and the content of its run.json."""
    description, stored = read_description(out, **given)
    plan = make_plan(description._replace(options={**description.options, **changes}))
    if plan.sources.get("dataset_checksum") != stored.get("dataset_checksum"):
        raise InputError(f"the data set is not the one that {out} was trained on")
    if (trained := sorted(plan.members[0].settings)) != (own := sorted(plan.agent.settings)):
        raise InputError(f"{out} was trained with the settings {trained}, but this agent has {own}")
    return plan, stored


def _check_fits(dataset: Dataset, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
    rows: Any = tree.map(lambda leaf: leaf.numpy(force=True), dataset.transitions)
    fitted("observations", tree.take(rows.obs, slice(1)), observation_space)
    fitted_actions(rows.action, action_space)


def _same_actions(own: gym.Space[Any] | None, other: gym.Space[Any]) -> bool:
    if isinstance(own, gym.spaces.Box) and isinstance(other, gym.spaces.Box):
        # Unlike ==, this lets their dtypes differ.
        return own.shape == other.shape and np.allclose([own.low, own.high], [other.low, other.high])
    return own is None or own == other


def _check_can_start(plan: Plan, num_envs: int) -> None:
    run, agent = plan.options, plan.agent
    check_names("setting", [*plan.evolved, *["lr"] * run.anneal_lr], agent.settings)
    if run.tensorboard:
        tensorboard.check_installed()
    if run.pbt_every:
        check_round(len(plan.members), run.pbt_fraction, run.pbt_factor)
        if plan.env is None:
            raise InputError("population-based training needs an environment to rank the members in")
        if agent.learns_from == "rollouts" and run.pbt_every % (span := run.rollout_steps * num_envs):
            raise InputError(
                f"pbt_every must be a multiple of a rollout's {span} steps, so that none is shared"
            )


def _stacking_frames(source: EnvSource, frames: int) -> gym.Env[Any, Any]:
    check_count("frame_stack", frames)
    env = make(source)
    if not isinstance(env, gym.Env):
        env.close()
        raise InputError(
            "frame_stack needs ordinary environments; stack frames inside a vector environment's own"
        )
    return gym.wrappers.FrameStackObservation(env, frames)


def _checksum(dataset: Dataset) -> int:
    total = 0
    for leaf in tree.leaves(dataset.transitions):
        total = zlib.crc32(leaf.contiguous().numpy(force=True).data, total)
    return total
