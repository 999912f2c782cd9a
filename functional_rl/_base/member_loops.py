"""Says which member is running where Python loops over them, in place of a vmap."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from functional_rl._base import torch_transforms
from functional_rl._base.tracer import recording


class Round(NamedTuple):
    """A loop is at the member in this `position`. It runs inside so many `vmaps`, and in this trace."""

    position: int
    vmaps: int
    tracer: recording.Tracer | None


_rounds: contextvars.ContextVar[tuple[Round, ...]] = contextvars.ContextVar("member_rounds", default=())
# The running loops, outermost first.
rounds = _rounds.get


@contextlib.contextmanager
def at(position: int) -> Iterator[None]:
    """The block is one round of a loop over members."""
    own = Round(position, len(torch_transforms.vmap_sizes()), recording.current())
    token = _rounds.set((*rounds(), own))
    try:
        yield
    finally:
        _rounds.reset(token)
