"""Finds and loads what a description names: its environments and its data set."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl.data import Dataset, load_dataset
from functional_rl.envs.host.batched import Batched
from functional_rl.envs.host.sources import EnvSource
from functional_rl.envs.host.teams import STATE
from functional_rl.run import fit
from functional_rl.run.description import Description, located
from functional_rl.run.env_sources import sources_of
from functional_rl.run.recipes import Recipe
from functional_rl.run.store.folder import Json


class Inputs(NamedTuple):
    """`probed` is what a trial of the environments showed, and `sources` says in JSON where all are from."""

    env: EnvSource | None
    eval_env: EnvSource | None
    probed: fit.Probed
    sources: Json


def open_environments(description: Description, defaults: Json, is_new: bool) -> Inputs:
    """`defaults` are the options that the agent or the user has set."""
    agent, given, dataset, *_ = description
    if given is None and dataset is None:
        raise InputError("training needs an environment (--env), or a data set (--dataset) when offline")
    private = agent.arguments.get("critic_only") if isinstance(agent, Recipe) else agent.critic_only
    needs_state = isinstance(private, list | tuple) and STATE in private
    env, eval_env = sources_of(given, defaults, needs_state, is_new=is_new)
    probed = fit.probe(env, eval_env, defaults, is_new=is_new, has_data=dataset is not None)
    if eval_env and not env:
        raise InputError("offline, env is only evaluated on; pass it in place of eval_env")
    is_evaluated = given is not None and not (isinstance(eval_env, Batched) and not eval_env.evaluates)
    sources: Json = {
        "env": given if isinstance(given, str) else None,
        "evaluated": is_evaluated,
        "dataset": located(dataset) if isinstance(dataset, str | Path) else None,
    }
    if env and not sources["env"]:
        sources["env_outline"] = probed.outlines["env"].text
    return Inputs(env, eval_env if is_evaluated else None, probed, sources)


def open_dataset(
    description: Description, inputs: Inputs, defaults: Json, is_new: bool, signals: Sequence[str] = ()
) -> Dataset | None:
    """The data set, with these `signals`."""
    dataset, (observation_space, action_space) = description.dataset, inputs.probed.spaces
    chosen = [name for name in ("clip_actions", "ends_at_terminals") if defaults.get(name)]
    if dataset is None:
        return None
    if not isinstance(dataset, Dataset):
        return load_dataset(
            dataset,
            observation_space,
            action_space,
            clip_actions="clip_actions" in chosen,
            # A stored run has settled where its episodes end, and its checksum holds it to that.
            ends_at_terminals="ends_at_terminals" in chosen or not is_new,
            signals=signals,
        )
    if chosen and is_new:
        raise InputError(f"this data set is already loaded; pass {chosen[0]} to frl.data.load_dataset")
    if not set(signals) <= set(dataset.transitions.signals):
        raise InputError(f"the agent needs the signals {tuple(signals)}; pass them to frl.data.load_dataset")
    if inputs.env is not None:
        fit.check_dataset(dataset, observation_space, action_space)
    return dataset


def checksum_of(dataset: Dataset) -> int:
    total = 0
    for leaf in tree.leaves(dataset.transitions):
        total = zlib.crc32(leaf.contiguous().numpy(force=True).data, total)
    return total
