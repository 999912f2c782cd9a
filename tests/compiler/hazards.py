"""Small functions that a compiler gets wrong if it writes too early or drops a copy or a rounding.

Each is `fn(state, rows) -> state` for a state of two matrices, and has no rounding error of its own.
"""

import torch
from gymnasium.spaces import Box, Discrete

import functional_rl as frl
from functional_rl import tree


def shifted(x):
    y = x.clone()
    y[1:] = x[:-1]
    return y


def with_own_rows(x, rows):
    y = x + 1
    y[rows] = y[1:3].clone()
    return y


def with_own_column(x):
    y = x + 1
    y.diagonal().copy_(y[:, 0].flip(0))
    y[1:] = y[:-1].clone()
    return y


def tripled_in_half_precision(x):
    y = x.half()
    y[1:].mul_(3)
    y[0] = x[1]
    return y.float()


def put(x, rows, values):
    return x.index_put((rows,), values)


HAZARDS = {
    "roll": lambda s, rows: (s[0].roll(3), s[1].roll(1, 0)),
    "flip": lambda s, rows: (s[0].flatten().flip(0).view_as(s[0]), s[1].flip(1)),
    "shift": lambda s, rows: (shifted(s[0]), torch.cat([s[1][1:], s[0][:1]])),
    "transpose": lambda s, rows: (s[0].T, (s[1] + 1).T),
    "swap": lambda s, rows: (s[1], s[0]),
    "swap after a put": lambda s, rows: (put(s[1], rows, s[0][:2]), s[0]),
    "put then roll": lambda s, rows: (put(s[0], rows, s[1][:2]).roll(1, 0), s[1]),
    "put then transpose": lambda s, rows: (put(s[0], rows, s[1][:2]).T, s[1]),
    "put of the state's own rows": lambda s, rows: (put(s[0], rows, s[0][1:3].clone()), s[1]),
    "put beside a read of the old rows": lambda s, rows: (put(s[0], rows, s[1][:2]), s[0].flip(0) + 1),
    "put of a result's own rows": lambda s, rows: (with_own_rows(s[0], rows) * 2, s[1]),
    "sum of a result's own rows": lambda s, rows: ((s[0] + 2).index_add(0, rows, (s[0] + 2)[1:3]) * 2, s[1]),
    "copy of a result's own column": lambda s, rows: (with_own_column(s[0]), s[1]),
    "round trip": lambda s, rows: (s[0].half().float(), s[1].bfloat16().float()),
    "half arithmetic": lambda s, rows: (tripled_in_half_precision(s[0]), (s[1].bfloat16() * 3 + 1).float()),
}


def _belt_step(belt, action, key, settings):
    """Every action clears the first row, so every policy has the same return."""
    belt = put(belt, action[None] // 2, belt.new_zeros(())).roll(1, 0)
    return belt, belt.new_zeros(1), belt[0].sum(), belt.new_zeros((), dtype=torch.bool)


def _belt_reset(key, settings):
    return torch.arange(8.0, device=key.device).view(4, 2), torch.zeros(1, device=key.device)


BELT = frl.pure.Env(_belt_reset, _belt_step, Box(-1, 1, (1,)), Discrete(2), 4)
BELT_RETURN = 13 + 9 + 5


def check(name, jit, device="cpu"):
    """Fail unless the function gives eager's very numbers: plainly, donated, and as a scan's carry."""
    step, rows = HAZARDS[name], torch.tensor([2, 0])

    def looped(state, rows):
        return frl.scan(lambda carry, _: (step(carry, rows), None), state, length=2)[0]

    for fn, donate in ((step, True), (step, False), (looped, False)):
        # Larger than one block of a GPU's kernel, and any vector.
        state = tuple(frl.random.uniform(key, (37, 37)) for key in frl.split(frl.key(0), 2))
        results = jit(fn, donate=donate)(*tree.map(lambda x: x.to(device, copy=True), (state, rows)))
        torch.testing.assert_close(tree.map(torch.Tensor.cpu, results), fn(state, rows), rtol=0, atol=0)
