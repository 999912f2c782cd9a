"""Picks a run's loop."""

from functional_rl.run.loops.common import Loop, Start
from functional_rl.run.loops.fused import FusedLoop
from functional_rl.run.loops.hosted import HostedLoop
from functional_rl.run.loops.off_policy import OffPolicyLoop
from functional_rl.run.loops.offline import OfflineLoop
from functional_rl.run.loops.overlapped import OverlappedLoop
from functional_rl.run.replays import keeps_frames


def make_loop(start: Start) -> Loop:
    plan, options = start.plan, start.plan.options
    if plan.dataset is not None:
        return OfflineLoop(start)
    if plan.is_pure:
        return FusedLoop(start)
    if options.overlap:
        return OverlappedLoop(start)
    is_apart = (
        options.replay
        or options.her
        or (options.replay_dir and options.device != "cpu")
        or keeps_frames(plan, start.format)
    )
    return OffPolicyLoop(start) if is_apart and plan.agent.learns_from == "replay" else HostedLoop(start)
