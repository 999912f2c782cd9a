"""Finds races in a kernel that Triton's interpreter runs, whether or not they spoil its result there.

The interpreter runs one block after another, and all lanes of a block at once. A GPU keeps neither order.
So an address that one lane of a launch writes may be read in that launch by that same lane alone.
"""

import contextlib
import dataclasses

import numpy as np


@dataclasses.dataclass
class Log:
    """The current launch's accesses, as arrays of (address, lane). `stored` counts all launches' writes."""

    reads: list = dataclasses.field(default_factory=list)
    writes: list = dataclasses.field(default_factory=list)
    stored: int = 0


LOG = Log()


def watch(builder):
    """Have the interpreter log every load, store and atomic update."""

    def logged(usual, accesses, pointers_at, mask_at):
        def call(*args):
            addresses, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            block = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
            lanes = np.flatnonzero(mask)
            accesses.append(np.stack([addresses.ravel()[lanes].astype(np.int64), (block << 32) + lanes], 1))
            return usual(*args)

        return call

    builder.create_masked_load = logged(builder.create_masked_load, LOG.reads, 0, 1)
    builder.create_masked_store = logged(builder.create_masked_store, LOG.writes, 0, 2)
    builder.create_atomic_rmw = logged(builder.create_atomic_rmw, LOG.writes, 1, 3)


@contextlib.contextmanager
def refused(kernel):
    """Around one launch."""
    LOG.reads.clear()
    LOG.writes.clear()
    yield
    reads, writes = (np.concatenate([np.empty((0, 2), np.int64), *x]) for x in (LOG.reads, LOG.writes))
    LOG.stored += len(writes)
    shared = np.intersect1d(reads[:, 0], writes[:, 0])
    accesses = np.concatenate([reads, writes])
    distinct = np.unique(accesses[np.isin(accesses[:, 0], shared)], axis=0)
    assert len(distinct) == len(shared), f"a race in {kernel}: one lane reads what another writes"
