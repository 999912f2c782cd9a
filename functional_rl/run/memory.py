"""Estimates a population's memory from one member's update, run eagerly on the CPU."""

import dataclasses
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._base.errors import InputError
from functional_rl._base.memory import check_fits, free_bytes
from functional_rl._base.torch_internals import TorchDispatchMode
from functional_rl._compiler.cuda import without_garbage_collection
from functional_rl.core.agent import Agent, Cycle
from functional_rl.core.batches import Rollout, Transition
from functional_rl.data.replay.frames import framed_row_bytes
from functional_rl.data.replay.prioritized import PRIORITY_BYTES
from functional_rl.data.replay.uniform import row_bytes
from functional_rl.run.members import root_keys
from functional_rl.run.plan import Plan
from functional_rl.run.replays import keeps_frames, needed_rows
from functional_rl.spaces import actions_of, with_open_masks
from functional_rl.training import acting
from functional_rl.training.collecting import example_of
from functional_rl.transforms.jit import disable_jit
from functional_rl.transforms.population import population
from functional_rl.tree import Tree

# A larger batch is extrapolated, so that estimating it cannot itself run out of memory.
_MEASURED_ROWS, _MEASURED_BYTES = 256, 1 << 33
# The state itself, the copy that jit's buffers hold, and a checkpoint on its way to disk.
_STATE_COPIES = 3


class Estimate(NamedTuple):
    """Bytes for each member, and for the data set that all members share."""

    state: int
    replay: int
    rollout: int
    update: int
    dataset: int

    @property
    def member(self) -> int:
        return self.state + self.replay + self.rollout + self.update

    def total(self, members: int) -> int:
        return self.dataset + members * self.member

    def on(self, device: torch.device, members: int) -> int:
        """What a run has yet to allocate on the device."""
        if device.type == "cpu":
            # The data set is in memory already.
            return self.total(members) - self.dataset
        # A run's graphs share one pool, but each is rehearsed outside it before it is captured.
        return self.total(members) + members * self.update


def parse_bytes(size: int | str) -> int:
    """Read a number of bytes, or a size such as 8GB (decimal), 8GiB or SLURM's 8G (both binary)."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(IB|B)?|B)?", str(size).strip().upper())
    if not found or not float(found[1]):
        raise InputError(f"memory must be a size such as 500MB or 8GiB, got {size!r}")
    power = "KMGT".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1000 if found[3] == "B" else 1024) ** power)


def check_memory(plan: Plan) -> None:
    """Refuse a run that would not fit. An update is tried only if a generous guess at it is too large."""
    device, members = torch.device(plan.options.device), len(plan.members)
    sizes = estimate(plan, guess=True)
    if sizes.on(device, members) > free_bytes(device):
        sizes = estimate(plan)
    largest = max(("state", "replay", "rollout", "update"), key=lambda part: getattr(sizes, part))
    advice = {
        "state": "the networks; lower their sizes",
        "replay": "the replay; lower replay_size, or keep it on disk with replay_dir",
        "rollout": "the rollout; lower rollout_steps",
        "update": "the update; lower batch_size or the networks' sizes",
    }[largest]
    size = sizes.on(device, members)
    check_fits("this run", size, device, f"most is for {advice}, or split the members with a sweep")


def estimate(plan: Plan, *, guess: bool = False) -> Estimate:
    """What a plan needs, apart from its environments. It depends on shapes, not on the machine."""
    options, one = plan.options, dataclasses.replace(plan, members=plan.members[:1])
    many, keys = population(plan.agent, sequential=options.sequential), root_keys(one.members, "cpu")
    state = one.initial_state(keys)
    sizes = Estimate(_STATE_COPIES * _bytes(state), 0, 0, 0, 0)
    with disable_jit():
        if plan.dataset is not None:
            row = plan.dataset.sample(keys, (1,), sequence_length=many.sequence_length)
            update = _batched_update(many, state, row, options.batch_size, guess)
            return sizes._replace(update=update, dataset=_bytes(plan.dataset.transitions))
        count, started = plan.num_envs, torch.ones(1, plan.num_envs, dtype=torch.bool)
        obs = with_open_masks(one.blank_obs("cpu"), started)
        memory, actions = many.init_carry(state, obs, keys), actions_of(plan.spaces[1])
        step = example_of(
            acting.choose(many, actions, state, memory, obs, started, keys, started[:, 0]), many.signals
        )
        if plan.agent.learns_from == "rollouts":
            rows = Rollout.of(step, started)
            size = options.rollout_steps * _bytes(rows)
            check_fits("one member's rollout", size, keys.device, "lower rollout_steps")
            if guess:
                return sizes._replace(
                    rollout=size, update=options.rollout_steps * count * _guess(state, _bytes(rows) // count)
                )
            rollout = tree.map(lambda x: torch.stack([x] * options.rollout_steps, 1), rows)
            return sizes._replace(rollout=size, update=_update(many, state, rollout))
        row = tree.map(lambda x: (x.float() if x.is_floating_point() else x)[:, :1], step)
        if length := many.sequence_length:
            row = tree.map(lambda x: x[:, :, None].expand(1, 1, length, *x.shape[2:]), row)
        stored = row_bytes(step, ahead := max(options.n_step, length))
        stored = framed_row_bytes(step, ahead, plan.stack) if keeps_frames(plan) else stored
        return sizes._replace(
            replay=needed_rows(plan)
            * (stored * (not options.replay_dir) + PRIORITY_BYTES * options.prioritized),
            update=_batched_update(many, state, row, options.batch_size, guess),
            dataset=0 if plan.prior is None else _bytes(plan.prior.transitions),
        )


def _bytes(tensors: Tree) -> int:
    return sum(leaf.nbytes for leaf in tree.leaves(tensors))


def _batched_update(many: Agent, state: Tree, row: Transition, batch_size: int, guess: bool) -> int:
    """The memory of one call, given one transition that leads with [1, 1]."""

    def measured(rows: int) -> int:
        batch = tree.map(lambda x: x.expand(1, many.updates_per_call, rows, *x.shape[2:]).clone(), row)
        return _bytes(batch) + _update(many, state, batch)

    length = max(many.sequence_length, 1)
    each = length * _guess(state, _bytes(row) * many.updates_per_call // length)
    if guess:
        return batch_size * each + 2 * _bytes(state)
    rows = _MEASURED_ROWS if _MEASURED_ROWS * each < _MEASURED_BYTES else 4
    if batch_size <= rows:
        return measured(batch_size)
    half, whole = measured(rows // 2), measured(rows)
    return whole + 2 * (whole - half) * (batch_size - rows) // rows


def _guess(state: Tree, row_bytes: int) -> int:
    """More than an update takes for one row, from the row itself and the outputs of all layers."""
    outputs = sum(
        x.numel() // min(x.shape[-2:])
        for x in tree.leaves(getattr(state, "variables", state))
        if x.ndim > 2 and x.numel()
    )
    return 100 * row_bytes + 64 * outputs


def _update(many: Agent, state: Tree, batch: Tree) -> int:
    def once() -> None:
        if not isinstance(cycle := many.train_step, Cycle):
            cycle(state, batch)
            return
        # The inner updates reuse one another's memory, so one of them is enough.
        prepared, minibatches = cycle.prepare(state, batch)
        first = tree.map(lambda x: x.select(cycle.axis, 0), minibatches)
        cycle.finish(cycle.update(prepared, first), first)

    once()  # Fills caches, which would otherwise count in a process's first estimate only.
    return _peak(once, (state, batch))


def _peak(work: Callable[[], None], inputs: Tree) -> int:
    # The collector's timing differs between processes, and shards must agree.
    with without_garbage_collection(), _Allocations(inputs) as allocations:
        work()
    return int(allocations.peak)


class _Allocations(TorchDispatchMode):
    """Follows how many bytes of new tensors are alive."""

    def __init__(self, inputs: Tree) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._alive = 0
        self._seen = weakref.WeakSet(leaf.untyped_storage() for leaf in tree.leaves(inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree.leaves(result):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self._alive += change
        self.peak = max(self.peak, self._alive)
