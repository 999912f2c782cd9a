"""Replays that keep each image once. A row holds the numbers of its frames, which have their own ring."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from functional_rl import tree
from functional_rl._base.memory import check_fits
from functional_rl.core.batches import Transition
from functional_rl.core.protocols import Files, Saved
from functional_rl.data.replay.journal import LARGEST_PART_BYTES
from functional_rl.data.replay.prioritized import PrioritizedReplay
from functional_rl.data.replay.ring import take_rows
from functional_rl.data.replay.uniform import Replay, row_bytes
from functional_rl.tree import Tree

# A smaller frame is not worth its numbers.
_SMALLEST_BYTES = 256
# Each episode has one frame more than it has rows. If episodes are too short for this, the ring grows.
_FRAMES_PER_ROW, _GROWTH = 1.125, 1.5


def is_framed(leaf: Tensor, stack: int) -> bool:
    """For a part of an observation, which leads with [P, N]."""
    size = leaf.shape[2:].numel()
    return (
        leaf.dtype == torch.uint8 and leaf.ndim > 3 and not size % stack and size >= stack * _SMALLEST_BYTES
    )


def _numbered(example: Transition, stack: int) -> Transition:
    def numbers(leaf: Tensor) -> Tensor:
        return leaf.new_zeros((*leaf.shape[:2], stack), dtype=torch.int32) if is_framed(leaf, stack) else leaf

    return example._replace(obs=tree.map(numbers, example.obs), next_obs=tree.map(numbers, example.obs))


def framed_row_bytes(example: Transition, n_step: int, stack: int) -> int:
    frame = sum(x[0, 0].numel() // stack for x in tree.leaves(example.obs) if is_framed(x, stack))
    return row_bytes(_numbered(example, stack), n_step) + math.ceil(_FRAMES_PER_ROW * frame)


class FramedReplay(Replay):
    """Each image is `stack` frames, oldest first. Frames are shared only where their bytes are equal."""

    _READ_WHEN_TRACED: tuple[str, ...] = (*PrioritizedReplay._READ_WHEN_TRACED, "_frames")

    def __init__(self, example: Transition, capacity: int, *, stack: int, **options: Any) -> None:
        super().__init__(_numbered(example, stack), capacity, **options)
        self._stack, leaves = stack, tree.leaves(example.obs)
        self._shapes = {i: x.shape[2:] for i, x in enumerate(leaves) if is_framed(x, stack)}
        # The most frames that one member's step can add.
        self._burst = 2 * stack * self.num_envs
        self._frames = self._new_ring(math.ceil(_FRAMES_PER_ROW * capacity) + 2 * self._burst)
        # For each member: how many frames it has had, and a number below which no row needs any.
        self._counts, self._floors = np.zeros((2, self.members), np.int64)
        # Each environment's last `next_obs`, and its numbers.
        self._latest: dict[tuple[int, int], tuple[Tensor, list[int]]] = {}
        self._saved, self._entries = self._counts.copy(), list[Saved]()

    def _new_ring(self, size: int) -> Tensor:
        """One frame is those of all the images, side by side."""
        shape = (self.members, size, sum(x.numel() for x in self._shapes.values()) // self._stack)
        advice = "lower the replay size or the number of members, or keep it on disk"
        check_fits(
            f"a replay of {self.members} x {size:,} frames",
            math.prod(shape),
            self._directory or self.device,
            advice,
        )
        return self._allocate(shape, torch.uint8)

    def add(self, transitions: Transition, valid: NDArray[np.bool_] | None = None) -> Tensor:
        self._make_room()
        before, after = self._joined(transitions.obs), self._joined(transitions.next_obs)
        numbers = np.zeros((2, self.members, self.num_envs, self._stack), np.int32)
        latest, self._latest = self._latest, {}
        for at in np.ndindex(self.members, self.num_envs):
            if valid is None or valid[at]:
                last, first = latest.get(at, (None, []))
                first = (
                    first if last is not None and last.equal(before[at]) else self._kept(at[0], before[at])
                )
                shared = first[1:] if after[at][:-1].equal(before[at][1:]) else []
                self._latest[at] = after[at], shared + self._kept(at[0], after[at][len(shared) :])
                numbers[:, at[0], at[1]] = first, self._latest[at][1]
        pairs = zip((transitions.obs, transitions.next_obs), torch.from_numpy(numbers), strict=True)
        obs, next_obs = (self._with(own, dict.fromkeys(self._shapes, x)) for own, x in pairs)
        return super().add(transitions._replace(obs=obs, next_obs=next_obs), valid)

    def _joined(self, obs: Tree) -> Tensor:
        leaves, shape = tree.leaves(obs), (self.members, self.num_envs, self._stack, -1)
        return torch.cat([leaves[i].reshape(shape) for i in self._shapes], -1).to(self.device)

    @staticmethod
    def _with(obs: Tree, leaves: dict[int, Tensor]) -> Tree:
        positions = itertools.count()
        return tree.map(lambda leaf: leaves.get(next(positions), leaf), obs)

    def _kept(self, member: int, frames: Tensor) -> list[int]:
        """An episode's first stack repeats one frame, which is kept once."""
        numbers = []
        for index, frame in enumerate(frames):
            if not index or not frame.equal(frames[index - 1]):
                self._frames[member, self._counts[member] % self._frames.shape[1]] = frame
                self._counts[member] += 1
            numbers.append(int(self._counts[member]) - 1)
        return numbers

    def _make_room(self) -> None:
        size = self._frames.shape[1]
        if (self._counts - self._floors).max() + self._burst > size:
            self._raise_floors()
            # With less to spare, the floors would have to be found again at almost every step.
            if (needed := int((self._counts - self._floors).max()) + self._burst) > 0.99 * size:
                self._grow(math.ceil(_GROWTH * needed))

    def _raise_floors(self) -> None:
        first = next(iter(self._shapes))
        numbers = tree.leaves(self.storage.obs)[first].unflatten(0, (self.members, -1))
        for member in np.flatnonzero(self.added):
            self._floors[member] = numbers[member, : self.added[member]].min()

    def _grow(self, size: int) -> None:
        old, self._frames = self._frames, self._new_ring(size)
        for member in range(self.members):
            for numbers in self._in_parts(self._floors[member], self._counts[member]):
                self._frames[member, numbers % size] = old[member, numbers % old.shape[1]]

    def _in_parts(self, first: int, end: int) -> list[Tensor]:
        numbers = torch.arange(first, end, device=self.device)
        return (
            list(numbers.split(max(1, LARGEST_PART_BYTES // self._frames.shape[2]))) if len(numbers) else []
        )

    def gather(self, rows: Tensor) -> Transition:
        steps = super().gather(rows)
        return self._in_full(steps, rows[..., None].expand_as(steps.reward) if self.sequence_length else rows)

    def _in_full(self, steps: Transition, rows: Tensor) -> Transition:
        def images(obs: Tree) -> Tree:
            numbers, size = tree.leaves(obs)[next(iter(self._shapes))], self._frames.shape[1]
            frames = take_rows(
                self._frames.flatten(0, 1), (rows // self.capacity * size)[..., None] + numbers % size
            )
            parts = frames.split([shape.numel() // self._stack for shape in self._shapes.values()], -1)
            shapes = self._shapes.items()
            return self._with(
                obs, {i: x.reshape(*rows.shape, *shape) for (i, shape), x in zip(shapes, parts, strict=True)}
            )

        return steps._replace(obs=images(steps.obs), next_obs=images(steps.next_obs))

    def snapshot(self, files: Files) -> Any:
        self._raise_floors()
        self._entries = [x for x in self._entries if x["end"] > self._floors[x["member"]]]
        for member in range(self.members):
            for numbers in self._in_parts(
                max(self._saved[member], self._floors[member]), self._counts[member]
            ):
                part = files.write("frames", [self._frames[member, numbers % self._frames.shape[1]]])
                self._entries.append({"member": member, "end": int(numbers[-1]) + 1, "part": part})
        self._saved = self._counts.copy()
        return {"rows": super().snapshot(files), "frames": self._entries, "counts": self._counts.tolist()}

    def restore(self, files: Files, snapshot: Any) -> None:
        super().restore(files, snapshot["rows"])
        self._counts[:], self._entries = snapshot["counts"], list(snapshot["frames"])
        self._saved = self._counts.copy()
        self._raise_floors()
        if (needed := int((self._counts - self._floors).max())) > self._frames.shape[1]:
            self._frames = self._new_ring(math.ceil(_GROWTH * needed))
        for entry in self._entries:
            frames = files.read(entry["part"])["0"][-self._frames.shape[1] :].to(self.device)
            numbers = torch.arange(entry["end"] - len(frames), entry["end"], device=self.device)
            self._frames[entry["member"], numbers % self._frames.shape[1]] = frames


class FramedPrioritizedReplay(FramedReplay, PrioritizedReplay):
    """Both at once."""
