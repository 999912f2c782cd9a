"""`Plan`: the agent, environments, data and members that a description stands for."""

import contextlib
import hashlib
import importlib.metadata
import platform
import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import functional_rl
from functional_rl import _migrate, tree
from functional_rl._base.errors import InputError, check_limit
from functional_rl.core.agent import Agent
from functional_rl.core.settings import Setting, check_names
from functional_rl.data import Dataset, load_dataset
from functional_rl.data.datasets import keys as data_keys
from functional_rl.data.datasets.mix import DatasetMix
from functional_rl.data.replay.ring import check_one_way_ahead
from functional_rl.envs import pure
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.buffers import Array
from functional_rl.envs.host.sources import EnvSource
from functional_rl.envs.host.teams import STATE
from functional_rl.phases import misreading
from functional_rl.pure.loop import check_apart
from functional_rl.run import credentials, fit, idleness, tensorboard, wrapping
from functional_rl.run.description import Description, located, read_description
from functional_rl.run.env_sources import sources_of
from functional_rl.run.fields import as_json
from functional_rl.run.members import Member, grid, names_in, varied
from functional_rl.run.options import OPTIONS, RunOptions, check_options, resolve_options
from functional_rl.run.outline import Outline
from functional_rl.run.presets import PRESETS, with_preset
from functional_rl.run.recipes import Recipe, is_built_in
from functional_rl.spaces import Observations, bounds_of, stored_dtype
from functional_rl.training.schedule import Schedule
from functional_rl.transforms.evolution import check_round
from functional_rl.transforms.population import population
from functional_rl.tree import Tree

_MOST_ENVS = 1_000_000
_PACKAGES = ("torch", "torchopt", "optree", "gymnasium", "numpy")
# These options change nothing that is compiled, apart from shapes.
_NO_CODE = {
    *(name for name, x in OPTIONS.items() if x.neutral),
    "warmup",
    "utd",
    "init_from",
    "score_wrapped",
    "eval_as_is",
} - {"sequential"}


@dataclass(frozen=True)
class Plan:
    """The agent and environments include what the options add. `sources` says in JSON where they are from."""

    agent: Agent
    env: EnvSource | None
    eval_env: EnvSource | None
    dataset: Dataset | None
    spaces: tuple[gym.Space[object], gym.Space[object]]
    options: RunOptions
    members: list[Member]
    sources: dict[str, Any]
    # Of one member, and the frames in each of its observations.
    num_envs: int
    stack: int
    # The agent as its recipe made it, with the observations that it takes; and the spaces it was made for.
    bare: tuple[Agent, gym.Space[object]]
    agent_spaces: tuple[gym.Space[object], gym.Space[object]]
    outlines: Mapping[str, Outline]
    # A data set beside the replay. `dataset` is for offline runs.
    prior: Dataset | None = None
    # Whether the action space brings code of the user's.
    has_own_actions: bool = False
    # What the user may not know, to be said as the run starts.
    remarks: Sequence[str] = ()
    # Why defaults leave a new run without any update, if they do.
    idle: str = ""
    habits: _migrate.Habits = _migrate.NEW

    @property
    def is_pure(self) -> bool:
        return isinstance(self.env, pure.Env)

    @property
    def settings(self) -> dict[str, Setting]:
        """Those of the agent, and of a pure environment."""
        return {**self.agent.settings, **(self.env.settings if isinstance(self.env, pure.Env) else {})}

    @property
    def schedule(self) -> Schedule:
        o = self.options
        return Schedule.of(
            self.agent, self.num_envs, warmup=o.warmup, utd=o.utd, rollout_steps=o.rollout_steps
        )

    @property
    def batch_shape(self) -> tuple[int, int]:
        """Of one member's batch from a replay or a data set."""
        return self.agent.updates_per_call, self.options.batch_size

    def mix_on(self, device: torch.device) -> DatasetMix | None:
        if self.prior is None:
            return None
        return DatasetMix(self.prior.to(device), self.options.dataset_share)

    def blank_obs(self, device: str) -> Tree:
        """Zeros in the form of the population's observations."""
        leading = (len(self.members), self.num_envs)
        return Observations(self.spaces[0]).map(
            lambda x: torch.zeros((*leading, *x.shape), dtype=stored_dtype(x), device=device)
        )

    @property
    def compile_cache_key(self) -> str | None:
        """Names the agent's code, if that is all our own, so that its compiled form can be found again."""
        recipe = self.sources["recipe"]
        has_data = self.prior is not None or self.dataset is not None
        if not recipe or not is_built_in(recipe["algorithm"]) or has_data or self.has_own_actions:
            return None
        options = {n: x for n, x in self.options.stored().items() if n not in _NO_CODE}
        spaces = [*tree.leaves(Observations(self.spaces[0]).map(lambda x: x)), self.spaces[1]]
        bounds = [(repr(x), *(np.asarray(bound).tobytes() for bound in bounds_of(x))) for x in spaces]
        return hashlib.sha256(repr((as_json(recipe), options, bounds)).encode()).hexdigest()

    def compile_cache_key_with(self, env: pure.Env) -> object:
        """The same for the agent in the pure `env` or `eval_env`. Its constants are tensors."""
        name = self.sources["env"] if env is self.env else self.options.eval_env
        return (
            self.compile_cache_key
            and isinstance(name, str)
            and name in pure.ENVS
            and (self.compile_cache_key, name, env.max_steps)
        )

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

    def scrubbing(self) -> contextlib.AbstractContextManager[None]:
        """Takes the run's credentials out of any error."""
        return credentials.scrubbing([self.sources, self.options.stored()])

    def describe(self) -> dict[str, Any]:
        """The content of run.json."""
        members = [member._asdict() for member in self.members]
        run = {"options": self.options.stored(), "members": members}
        described = {**self.sources, **run, "threads": torch.get_num_threads(), "versions": versions()}
        return {**described, **credentials.hidden({name: described[name] for name in ("recipe", "options")})}


def versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"functional-rl": functional_rl.__version__, "python": platform.python_version(), **packages}


def make_plan(
    description: Description, static: Collection[str] = (), *, habits: _migrate.Habits | None = None
) -> Plan:
    """Check a description, and build its parts. `static` are the other names that a sweep may vary.

    `habits` are those of a run or a sweep that has begun. It is spared the checks for new runs.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(credentials.scrubbing(description.arguments))
        if habits:
            stack.enter_context(misreading.as_stored())
        if habits and habits.ignores_other_names:
            stack.enter_context(data_keys.without_other_names())
        return replace(_plan_of(description, static, is_new=not habits), habits=habits or _migrate.NEW)


def _plan_of(description: Description, static: Collection[str], is_new: bool) -> Plan:
    names, chosen = names_in(description.settings), set(description.options)
    if description.members is None and description.options.get("preset"):
        description = with_preset(description)
    agent, env, dataset, settings, options, members = description
    if not isinstance(agent, Agent | Recipe):
        raise InputError(f"expected an Agent, such as frl.agents.td3(...), got {agent!r}")
    if env is None and dataset is None:
        raise InputError("training needs an environment (--env), or a data set (--dataset) when offline")
    sources: dict[str, Any] = {
        "env": env if isinstance(env, str) else None,
        "evaluated": env is not None,
        "dataset": None,
    }
    defaults = {**getattr(agent, "run_defaults", {}), **options}
    private = agent.arguments.get("critic_only") if isinstance(agent, Recipe) else agent.critic_only
    env, eval_env = sources_of(
        env, defaults, isinstance(private, list | tuple) and STATE in private, is_new=is_new
    )
    first, spaces, num_envs, stack, outlines, offers_mask = fit.probe(
        env, eval_env, defaults, is_new=is_new, has_data=dataset is not None
    )
    sources |= {"env_outline": outlines["env"].text} if env and not sources["env"] else {}
    if isinstance(eval_env, Batched) and not eval_env.evaluates:
        eval_env, sources["evaluated"] = None, False
    if isinstance(dataset, str | Path):
        sources["dataset"] = located(dataset)
    if dataset is not None:
        reading: dict[str, Any] = {
            name: True for name in ("clip_actions", "ends_at_terminals") if defaults.get(name)
        }
        if not isinstance(dataset, Dataset):
            # A stored run has settled where its episodes end, and its checksum holds it to that.
            settled = {} if is_new else {"ends_at_terminals": True}
            dataset = load_dataset(dataset, spaces[0], spaces[1], None, **reading | settled)
        elif reading and is_new:
            raise InputError(f"this data set is already loaded; pass {min(reading)} to frl.data.load_dataset")
        elif env is not None:
            fit.check_dataset(dataset, *spaces)
        spaces = (dataset.observation_space, dataset.action_space) if env is None else spaces
        sources["dataset_checksum"] = _checksum(dataset)
    if eval_env and not env:
        raise InputError("offline, env is only evaluated on; pass it in place of eval_env")
    recipe = agent.resolved()._asdict() if isinstance(agent, Recipe) else None
    own = wrapping.agent_spaces(first, spaces)
    built = agent.build(*own) if isinstance(agent, Recipe) else agent
    share = {**built.run_defaults, **options}.get("dataset_share") if built.learns_from == "replay" else 0
    prior, dataset = (dataset, None) if share and env else (None, dataset)
    if (built.learns_from == "dataset") != (dataset is not None):
        need = "needs a data set (--dataset)" if dataset is None else "takes no data set"
        hint = " without an environment and a dataset_share" * (built.learns_from == "replay")
        raise InputError(f"an agent that learns from {built.learns_from} {need}{hint}")
    if share and prior is None and members is None:
        if "dataset_share" in options:
            raise InputError("dataset_share needs a data set (--dataset)")
        warnings.warn(
            "no data set is given (--dataset), so this run learns from its replay alone", stacklevel=2
        )
    if env is not None:
        fit.check_actions(built.action_space, own[1])
    if members is None:
        check_options(built, options)
    run = resolve_options(built, options)
    if isinstance(agent, Recipe) and _outlasts_default_schedule(agent, built, run.steps):
        # As in the reference, whose schedule spans its run.
        agent = Recipe(agent.algorithm, {**agent.arguments, "decay_updates": run.steps})
        recipe, built = agent.resolved()._asdict(), agent.build(*own)
    if is_new and recipe and ":" in recipe["algorithm"]:
        _check_keywords_are_passed_on(recipe, built, run, chosen)
    bare = built, getattr(first, "player_space", spaces[0]) if built.action_mask else own[0]
    remarks = _remarks(sources["env"] or "", recipe, built, run, offers_mask)
    built = wrapping.wrapped(built, run, first, own[0], num_envs or run.num_envs)
    if isinstance(env, pure.Env):
        check_apart(built, env)
        sources["env_settings"] = {name: x.default for name, x in env.settings.items()}
    plan = Plan(
        built,
        env,
        eval_env,
        dataset,
        spaces,
        run,
        members or [],
        {"recipe": recipe, **sources},
        num_envs or run.num_envs,
        stack,
        bare,
        own,
        outlines,
        prior,
        hasattr(own[1], "actions"),
        remarks,
    )
    if members is None:
        check_names("setting", [*names, *names_in(settings)], {*plan.settings, *static})
        for name in (name for name in names if name not in plan.settings):
            raise InputError(f"{name} is a static setting: pass static={{{name!r}: [...]}}")
        plan.members.extend(grid(plan.settings, settings, range(run.first_seed, run.first_seed + run.seeds)))
        _check_can_start(plan)
    return (
        replace(plan, idle=idleness.why_no_update(plan.agent, run, plan.num_envs, chosen)) if is_new else plan
    )


def stored_plan(out: Path, changes: Mapping[str, Any], **given: Any) -> tuple[Plan, dict[str, Any]]:
    """The plan in a run's folder, with `changes` to its options, and the content of its run.json."""
    description, stored = read_description(out, changes, **given)
    plan = make_plan(description, habits=_migrate.Habits.of(stored))
    if plan.sources.get("dataset_checksum") != stored.get("dataset_checksum"):
        raise InputError(f"the data set is not the one that {out} was trained on")
    for member in plan.members:
        member.settings.update(_migrate.member_settings(member.settings, plan.agent.settings))
    if (trained := sorted(plan.members[0].settings)) != (own := sorted(plan.settings)):
        raise InputError(f"{out} was trained with the settings {trained}, but this agent has {own}")
    return plan, stored


def _check_keywords_are_passed_on(
    recipe: Mapping[str, Any], agent: Agent, run: RunOptions, chosen: Collection[str]
) -> None:
    """A keyword gets the flag of its name, so it must pass the value on to the option or setting."""
    values = {name: getattr(run, name) for name, x in OPTIONS.items() if agent.learns_from in x.loops}
    values |= {name: x.default for name, x in agent.settings.items()}
    for name, value in recipe["arguments"].items():
        if name in values and name not in chosen and as_json(values[name]) != as_json(value):
            raise InputError(
                f"{recipe['algorithm']} has a keyword {name}, which takes that flag and is {value!r}, but "
                f"the run's own {name} is {values[name]!r}; rename the keyword, or pass its value on with "
                "frl.agents.with_defaults"
            )


def _outlasts_default_schedule(recipe: Recipe, agent: Agent, steps: int) -> bool:
    defaults = recipe.resolved().arguments.keys() - recipe.arguments.keys()
    return "decay_updates" in defaults and steps > agent.assumes.decay_updates


def _remarks(
    env: str, recipe: Mapping[str, Any] | None, agent: Agent, run: RunOptions, offers_mask: bool
) -> list[str]:
    found = []
    if (
        recipe
        and (recipe["algorithm"], env) in PRESETS
        and not run.preset
        and any(PRESETS[recipe["algorithm"], env])
    ):
        found.append(f"{recipe['algorithm']} has a preset for {env}; --preset starts from those settings.")
    if offers_mask and not agent.action_mask and not run.action_masks and agent.learns_from != "dataset":
        found.append(
            "The environment offers an action mask, which this run ignores; --action-masks obeys it."
        )
    return found


def _check_can_start(plan: Plan) -> None:
    run, agent = plan.options, plan.agent
    if not plan.is_pure and not isinstance(plan.env, Batched | None):
        check_limit(
            "the number of environments, of all members together,",
            len(plan.members) * plan.num_envs,
            _MOST_ENVS,
        )
    agent.assumes.check_length(run.steps)
    for data in filter(None, (plan.dataset, plan.prior)):
        agent.assumes.check_rewards(data.transitions.reward)
    if plan.dataset is not None and any(stage.steps < agent.updates_per_call for stage in agent.periodic):
        raise InputError(f"offline, a periodic stage can run at most every {agent.updates_per_call} updates")
    check_one_way_ahead(run.n_step, agent.sequence_length)
    if run.her and (agent.sequence_length or isinstance(plan.env, pure.Env | Batched)):
        raise InputError("her needs a Gymnasium environment, and an agent that replays single steps")
    if plan.is_pure:
        for name in ("env_workers", "workers", "overlap", "replay", "info_keys"):
            if getattr(run, name):
                raise InputError(
                    f"{name} does not apply to a pure environment, which runs in the compiled loop"
                )
        if run.replay_dir and run.device != "cpu":
            raise InputError("on a GPU, the compiled loop of a pure environment cannot use replay_dir")
    if run.pbt_every and (apart := [name for name in varied(plan.members) if name not in agent.settings]):
        raise InputError(f"population-based training cannot rank members whose {apart[0]} differs")
    check_names("setting", [*plan.evolved, *["lr"] * run.anneal_lr], agent.settings)
    wanted = [
        x
        for x in ("keep_best", "common_episodes", "final_episodes", "eval_at_start", "info_keys")
        if getattr(run, x)
    ]
    if wanted and plan.eval_env is None:
        raise InputError(f"{wanted[0]} needs an environment to evaluate in")
    if run.tensorboard:
        tensorboard.check_installed()
    if run.pbt_every:
        check_round(len(plan.members), run.pbt_fraction, run.pbt_factor)
        if plan.eval_env is None:
            raise InputError("population-based training needs an environment to rank the members in")
        if agent.learns_from == "rollouts" and run.pbt_every % (span := run.rollout_steps * plan.num_envs):
            raise InputError(
                f"pbt_every must be a multiple of a rollout's {span} steps, so that none is shared"
            )


def _checksum(dataset: Dataset) -> int:
    total = 0
    for leaf in tree.leaves(dataset.transitions):
        total = zlib.crc32(leaf.contiguous().numpy(force=True).data, total)
    return total
