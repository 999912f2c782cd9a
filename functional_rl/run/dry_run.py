"""Tries an update before a run starts, to catch a faulty part, or one that ignores a field of its batch."""

import warnings
from collections.abc import Callable

import numpy as np
import torch

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl._base.tracer.switches import gradients_without_dynamo
from functional_rl.core.batches import Transition, present
from functional_rl.run.replays import Start, make_replay
from functional_rl.training.schedule import Schedule
from functional_rl.transforms.jit import jit_is_disabled
from functional_rl.tree import Tree


def will_learn(schedule: Schedule, steps: int) -> bool:
    """Whether any update comes due within the steps. If none does, it warns."""
    calls = schedule.due(steps)
    if not calls:
        cause = f"warmup is {schedule.warmup} of the {steps} steps to learn from"
        cause = f"one rollout takes {schedule.period} steps" if schedule.rollout_steps else cause
        warnings.warn(f"no update will be made: {cause}", stacklevel=2)
    return bool(calls)


def example_batch(start: Start, example: Transition) -> Transition:
    """A batch from a small replay like the run's, whose rows are all the `example`."""
    plan, keys = start.plan, start.keys
    scratch = make_replay(start, example, is_scratch=True)
    scratch.add(example, np.ones(example.reward.shape, bool))
    rows = scratch.draw(keys.to(scratch.device), plan.batch_shape)
    batch = tree.map(lambda x: x.to(keys.device), scratch.gather(rows))
    mix = plan.mix_on(torch.device("cpu"))
    return mix.mixed(batch, keys) if mix else batch


def dry_run_update(start: Start, batch: Transition) -> None:
    """Make one update and discard it, so that a faulty part fails now and not after the warm-up."""
    if jit_is_disabled():
        start.many.train_step(start.state, batch)
    if start.is_new:
        with gradients_without_dynamo():
            check_fields_are_used(start.many.train_step, start.state, batch)


def check_fields_are_used(step: Callable[[Tree, Transition], Tree], state: Tree, batch: Transition) -> None:
    """Spoil one field at a time, and see which networks notice."""
    if not present((batch.weight, batch.later_rewards)):
        return
    batch = batch._replace(terminated=torch.zeros_like(batch.terminated))
    if present(batch.steps):
        batch = batch._replace(steps=torch.full_like(batch.steps, batch.later_rewards.shape[-1] + 1))

    def learned(batch: Transition) -> dict[str, list[bytes]]:
        new = step(state, batch)
        parts = (
            {n: (x, new.optimizers.get(n)) for n, x in new.variables.items()}
            if hasattr(new, "optimizers")
            else {"state": new}
        )
        return {
            name: [leaf.double().numpy(force=True).tobytes() for leaf in tree.leaves(x)]
            for name, x in parts.items()
        }

    usual = learned(batch)

    def noticing(field: str) -> set[str]:
        spoiled: Tree = tree.map(
            lambda x: x * torch.nan if x.is_floating_point() else torch.ones_like(x), getattr(batch, field)
        )
        return {name for name, x in learned(batch._replace(**{field: spoiled})).items() if x != usual[name]}

    rewarded = noticing("reward")
    if present(batch.weight):
        _require(
            rewarded - noticing("weight"),
            "batch.weight, which prioritized replay needs; see frl.phases.regression, "
            "or leave out prioritized",
        )
    if present(batch.later_rewards):
        aware, reading_ahead = noticing("later_rewards"), noticing("next_obs")
        # A model of the next reward is right to read one step only, and so is one of observations alone.
        linking = reading_ahead & (rewarded | noticing("obs") | noticing("action"))
        unaware = linking - aware - (noticing("steps") - rewarded)
        _require(
            unaware if aware else unaware | rewarded,
            "later_rewards and steps, though next_obs is n steps on; see frl.phases.backup, "
            "or leave out n_step",
        )


def _require(ignoring: set[str], what: str) -> None:
    if ignoring:
        raise InputError(f"the update of the {' and '.join(sorted(ignoring))} ignores {what}")
