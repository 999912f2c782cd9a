"""The operator behind `frl.debug.print`, which a trace records like any other, and which Python runs.

It shows `texts` with the `values` between them, each in the format of its spec. `members` has an entry for
each vmap or loop over members around the call, outermost first: a loop's position, or minus a vmap's size.
Every value leads with one axis for each of those vmaps.
"""

import contextlib
import contextvars
import itertools
import re
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, fx

from functional_rl._base import member_loops, torch_transforms
from functional_rl._base.rehearsals import is_rehearsing, rehearsing
from functional_rl._base.tracer import recording

_first_member = contextvars.ContextVar("first_member", default=0)


def emit(values: Sequence[Tensor], texts: list[str], specs: list[str], members: Sequence[int] = ()) -> None:
    """Print now, or record the operator. The running vmaps and loops join the `members`."""
    tracer, sizes = recording.current(), torch_transforms.vmap_sizes()
    if tracer is None and (is_rehearsing() or _is_exporting()):
        return
    around = [-size for size in sizes.values()]
    # A loop outside this trace is added when the trace is replayed or run.
    for own in reversed([x for x in member_loops.rounds() if x.tracer is tracer]):
        around.insert(own.vmaps, own.position)
    values = [x.detach() for x in values]
    with torch_transforms.outside_transforms():
        plain = [_with_every_axis(x, sizes) for x in values]
        (OPERATOR if tracer else _show)(plain, texts, specs, [*around, *members])


def _is_exporting() -> bool:
    """`torch.export` runs a function on tensors without values, for a program that has no Python."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _with_every_axis(x: Tensor, sizes: dict[int, int]) -> Tensor:
    """The plain tensor under `x`, with an axis even for each vmap whose members share it."""
    plain, levels = torch_transforms.unbatch(x)
    for axis, level in enumerate(sizes):
        plain = plain if level in levels else plain.unsqueeze(axis)
    return plain.expand((*sizes.values(), *plain.shape[len(sizes) :]))


def _as_text(x: Tensor, spec: str) -> str:
    """On one line. NumPy leaves out the middle of more than a thousand numbers."""

    def number(value: object) -> str:
        return format(np.asarray(value).item(), spec) if spec else str(value)

    array = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    text = np.array2string(array, sys.maxsize, separator=", ", formatter={"all": number})
    return re.sub(r"\n\s*", " ", text)


def _show(
    values: list[Tensor],
    texts: list[str],
    specs: list[str],
    members: list[int],
    outer: Sequence[int] = (),
    first: int = 0,
) -> None:
    """Each label starts with `outer`, and the outermost of the `members` are counted from `first`."""
    lines = []
    for positions in itertools.product(*(range(-x) if x < 0 else [x] for x in members)):
        row = tuple(position for position, x in zip(positions, members, strict=True) if x < 0)
        shown = [_as_text(x[row], spec) for x, spec in zip(values, specs, strict=True)]
        line = "".join(text + value for text, value in zip(texts, [*shown, ""], strict=True))
        label = [*outer, *(x + first for x in positions[:1]), *positions[1:]]
        lines.append(f"{label} {line}\n" if label else f"{line}\n")
    # One write, so that two threads cannot mix their lines.
    print("".join(lines), end="", flush=True)


def _run_compiled(values: list[Tensor], texts: list[str], specs: list[str], members: list[int]) -> None:
    if not is_rehearsing():
        outer = [x.position for x in member_loops.rounds()]
        _show(values, texts, specs, members, outer, _first_member.get())


_NAME = "functional_rl::print"
torch.library.define(_NAME, "(Tensor[] values, str[] texts, str[] specs, int[] members) -> ()")
torch.library.impl(_NAME, "default", _run_compiled)
OPERATOR = torch.ops.functional_rl.print.default


@contextlib.contextmanager
def playing_member(position: int) -> Iterator[None]:
    """Code that was compiled for a population of one is run for this member."""
    token = _first_member.set(position)
    try:
        yield
    finally:
        _first_member.reset(token)


def recorded() -> list[fx.Node]:
    """The prints in the running trace."""
    tracer = recording.current()
    return list(tracer.graph.find_nodes(op="call_function", target=OPERATOR)) if tracer else []


def erase_all_but(kept: list[fx.Node]) -> None:
    """Take back the prints of code whose trace is discarded."""
    for node in set(recorded()) - set(kept):
        node.graph.erase_node(node)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """The block prints nothing, now or when its trace is run."""
    earlier = recorded()
    with rehearsing():
        yield
    erase_all_but(earlier)
