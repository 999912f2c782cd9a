"""torch's recurrent operators, which vmap cannot batch, as plain ones. Time is a scan."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from functional_rl import tree
from functional_rl._scan import trees as loops
from functional_rl.tree import Tree

# (the input's share of the gates, the hidden state's share, the state) -> the next state.
Gates = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, candidate, show = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    new, old = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    read, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + read * old[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


_GATES: dict[str, Gates] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda new, old, state: [(new + old).tanh()],
    "rnn_relu": lambda new, old, state: [(new + old).relu()],
}
LAYERS = {getattr(torch, name): gates for name, gates in _GATES.items()}
CELLS = {getattr(torch, f"{name}_cell"): gates for name, gates in _GATES.items()}


def cell(
    gates: Gates,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    state = tree.leaves(hx)
    state = gates(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return tuple(state) if gates is _lstm else state[0]


def layers(
    gates: Gates,
    drop: Callable[[Tensor, float, bool], Tensor],
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The arguments after `drop` are those of torch's operator."""
    x, ways, lasts = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, []
    each = len(weights) // (depth * ways)
    for level in range(depth):
        x, outputs = drop(x, dropout, training) if level else x, []
        for way in range(ways):
            index = level * ways + way
            w_ih, w_hh, *rest = weights[index * each :][:each]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            step = functools.partial(_step, gates, w_hh, b_hh, projection)
            given, first = linear(x.flip(0) if way else x, w_ih, b_ih), [h[index] for h in tree.leaves(hx)]
            last, output = loops.scan(step, first, given, len(x), "a recurrent layer must keep its state")
            outputs.append(output.flip(0) if way else output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *tree.stack(lasts)


def _step(
    gates: Gates, weight: Tensor, bias: Tensor | None, projection: Tree, state: Tree, given: Tensor
) -> Tree:
    hidden, *rest = gates(given, linear(state[0], weight, bias), state)
    hidden = linear(hidden, *projection) if projection else hidden
    return [hidden, *rest], hidden
