"""Makes the replay that a run's options ask for, and saves it as data sets."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from functional_rl import tree
from functional_rl._base import naming
from functional_rl._base.errors import InputError
from functional_rl._base.memory import free_bytes
from functional_rl.core.batches import Transition
from functional_rl.data import HindsightReplay, PrioritizedReplay, Replay, dataset_from_replay
from functional_rl.data.datasets.episode_ends import with_every_end
from functional_rl.data.replay.frames import FramedPrioritizedReplay, FramedReplay, is_framed
from functional_rl.data.replay.interface import checked_replay
from functional_rl.data.replay.prioritized import PRIORITY_BYTES
from functional_rl.data.replay.uniform import row_bytes
from functional_rl.envs.checks.checking import watching_global_generators
from functional_rl.envs.host.sources import make
from functional_rl.run.loops.common import Start
from functional_rl.run.plan import Plan

_MOST_RESERVED = 4 << 30
# Priorities are written at once, so their bytes count this many times.
_PRIORITY_WEIGHT = 16


def capacity_of(plan: Plan) -> int:
    return min(plan.options.replay_size, max(plan.options.steps, 2 * plan.num_envs))


def _reserved(plan: Plan, example: Transition) -> int:
    """The whole `replay_size` where that costs little, so that runs of any length share their compiled code.

    Main memory is not used until it is written, apart from the priorities.
    """
    options, device = plan.options, torch.device(plan.options.device)
    rows = len(plan.members) * options.replay_size
    size = rows * (row_bytes(example, 2) + _PRIORITY_WEIGHT * PRIORITY_BYTES * options.prioritized)
    is_cheap = (
        device.type == "cpu"
        and not options.replay_dir
        and size <= min(_MOST_RESERVED, free_bytes(device) / 2)
    )
    return options.replay_size if is_cheap else capacity_of(plan)


def keeps_frames(plan: Plan, format: int) -> bool:
    """Format 1 has whole observations in its rows, and so does the loop on a pure environment."""
    has_images = any(is_framed(x, plan.stack) for x in tree.leaves(plan.blank_obs("meta")))
    return has_images and format > 1 and not plan.is_pure and not (plan.options.replay or plan.options.her)


def make_replay(start: Start, example: Transition, capacity: int | None = None) -> Any:
    options, is_the_runs, capacity = start.plan.options, not capacity, capacity or capacity_of(start.plan)
    if options.replay:
        own = options.replay if callable(options.replay) else naming.function(options.replay)
        replay = checked_replay(own(example, capacity))
    # A rehearsal's replay holds made-up rows, whose rewards hindsight would refuse.
    elif options.her and is_the_runs:
        assert start.plan.env
        with watching_global_generators():
            spare = make(start.plan.env)
            spare.reset(seed=0)
        own = spare.get_wrapper_attr("compute_reward")
        replay = HindsightReplay(
            example, capacity, own, share=options.her_share, directory=options.replay_dir or None
        )
        weakref.finalize(replay, spare.close)
    else:
        shared: dict[str, Any] = {"n_step": options.n_step, "directory": options.replay_dir or None}
        shared["sequence_length"] = start.many.sequence_length
        shared |= (
            {"alpha": options.priority_alpha, "beta": options.priority_beta} if options.prioritized else {}
        )
        if keeps_frames(start.plan, start.format):
            kind = FramedPrioritizedReplay if options.prioritized else FramedReplay
            replay = kind(example, capacity, stack=start.plan.stack, **shared)
        else:
            capacity = _reserved(start.plan, example) if is_the_runs else capacity
            replay = (PrioritizedReplay if options.prioritized else Replay)(example, capacity, **shared)
    if options.save_replay and not isinstance(replay, Replay):
        raise InputError("save_replay needs a frl.data.Replay, or a subclass of it")
    if hasattr(replay, "update_priorities") and start.many.td_error is None:
        raise InputError("prioritized replay needs an agent with a td_error function")
    return replay


def save_replay(replay: Replay, plan: Plan, out: Path, step: int, say: Callable[[str], None]) -> None:
    """Write each member's replay as a data set. One with bad rows is named and left out."""
    for row, member in enumerate(plan.members):
        path = out / f"replay-{member.number}-step-{step}.npz"
        try:
            dataset = with_every_end(dataset_from_replay(replay, row, *plan.spaces))
        except InputError as error:
            say(f"the replay of member {member.number} is not saved: {error}")
            continue
        # A run that was cut off here has left this file, perhaps in part.
        path.unlink(missing_ok=True)
        dataset.save(path)
