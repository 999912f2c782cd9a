"""Refuses a new run whose options do not fit its agent, its environment or each other."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from functional_rl._base.errors import InputError, check_limit
from functional_rl.core.agent import Agent
from functional_rl.core.settings import check_names
from functional_rl.data.replay.ring import check_one_way_ahead
from functional_rl.envs import pure
from functional_rl.envs.host.batched import Batched
from functional_rl.run import tensorboard
from functional_rl.run.fields import as_json
from functional_rl.run.members import varied
from functional_rl.run.options import OPTIONS, RunOptions
from functional_rl.run.plan import Plan
from functional_rl.run.store import folder
from functional_rl.transforms.evolution import check_round

_MOST_ENVS = 1_000_000


def check_keywords_are_passed_on(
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


def check_can_start(plan: Plan) -> None:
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
    is_offline = plan.dataset is not None
    plan.schedule.check_periodic(agent.updates_per_call if is_offline else plan.num_envs * (run.overlap or 1))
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
    if run.online and run.init_from:
        _check_same_reward_scale(plan)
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


def _check_same_reward_scale(plan: Plan) -> None:
    """Critics that were trained offline expect rewards on the scale that they had there."""
    earlier = folder.read_json(Path(plan.options.init_from) / folder.DESCRIPTION)
    scales = [
        normalizes and sources.get("dataset_checksum")
        for normalizes, sources in (
            (earlier["options"]["normalize_rewards"], earlier),
            (plan.options.normalize_rewards, plan.sources),
        )
    ]
    if scales[0] != scales[1]:
        raise InputError(
            f"{plan.options.init_from} learned from rewards on another scale; give normalize_rewards as it "
            "had it, and with that, the same data set"
        )
