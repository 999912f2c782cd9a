"""Writes the source of a random `step(state, x, at) -> (state, y)`, running each line to learn its shape.

A value is `exact` if every right compiler gives the same bits for it: it comes from moves, single sums and
powers of two. Only such values meet a comparison, a rounding or a kink, so no result hangs on a last bit.
"""

import dataclasses
import math
import random

import torch

# Whole numbers stay below this.
MODULUS = 97
_LARGEST_VALUE, _MOST_ELEMENTS = 4, 6000


@dataclasses.dataclass
class Memory:
    """What a tensor shares with its views. Inputs are never written, nor is what a gradient has saved."""

    is_writable: bool


@dataclasses.dataclass
class Value:
    code: str
    shape: tuple
    is_whole: bool
    is_exact: bool
    memory: Memory

    def __str__(self):
        return self.code


class Writer:
    """Every value is a matrix. The leaves of `state` whose names are in `exact` stay exact."""

    def __init__(self, rng: random.Random, state, x, at, exact):
        self.rng, self.lines, self.values = rng, [], []
        self.scope = {"torch": torch, "state": state, "x": x, "at": at}
        self.state = {
            name: self.define(f"state[{name!r}]", is_exact=name in exact, memory=Memory(False))
            for name in state
        }
        self.define("x", is_exact=True, memory=Memory(False))

    def source(self, length):
        kinds = [
            *[self.view, self.move, self.indexed_write, self.write_in_place] * 3,
            *[self.indexed_read, self.arithmetic] * 2,
            *[self.reduction, self.product, self.choice, self.round_trip, self.reshape],
        ]
        for _ in range(length):
            self.rng.choice(kinds)(self.pick())
        leaves = ", ".join(f"{name!r}: {self.next_value(old)}" for name, old in self.state.items())
        y = self.pick(is_whole=False)
        self.is_y_exact = y.is_exact
        self.lines.append(f"return {{{leaves}}}, {y}")
        return "def step(state, x, at):\n" + "".join(f"    {line}\n" for line in self.lines)

    def next_value(self, old):
        if self.rng.random() < 0.2:
            # It is passed through, or swapped with another leaf.
            twins = [x for x in self.state.values() if x.shape == old.shape and self.can_fill(old, x)]
            return self.rng.choice(twins)
        new = self.operand_for(old, old.shape)
        if self.rng.random() < 0.5:
            # A leaf that is made from its own old elements is the hard case for writing in place.
            kind = self.rng.choice([self.move, self.move, self.indexed_write, self.indexed_read])
            kind(self.rng.choice([old, self.define(f"{new} + {old}", new, old)]))
            if self.can_fill(old, self.values[-1]):
                new = self.fitted(self.values[-1], old.shape)
        return f"{new} % {MODULUS}" if old.is_whole and self.rng.random() < 0.5 else new

    # Lines and operands

    def run(self, line):
        self.lines.append(line)
        exec(line, self.scope)

    def define(self, code, *operands, is_exact=True, memory=None):
        name = f"v{len(self.lines)}"
        self.run(f"{name} = {code}")
        x = self.scope[name]
        is_whole = not x.is_floating_point()
        is_exact = is_whole or (is_exact and all(operand.is_exact for operand in operands))
        value = Value(name, tuple(x.shape), is_whole, is_exact, memory or Memory(True))
        if not is_whole and (largest := float(x.abs().max())) > _LARGEST_VALUE:
            return self.define(f"{name} * {2.0 ** -math.floor(math.log2(largest))}", value)
        if x.numel() <= _MOST_ELEMENTS:
            self.values.append(value)
        return value

    def pick(self, among=None, **wanted):
        """Later values are likelier, so that lines build on each other."""
        pool = [x for x in among or self.values if all(getattr(x, k) == v for k, v in wanted.items())]
        return self.rng.choices(pool, [(i + 1) ** 2 for i in range(len(pool))])[0]

    def can_fill(self, target, source):
        return source.is_whole == target.is_whole and (source.is_exact or not target.is_exact)

    def operand_for(self, target, shape):
        """A value of this shape, which is at least as exact as the target."""
        pool = [x for x in self.values if self.can_fill(target, x)]
        alike = [x for x in pool if x.shape == shape]
        return self.fitted(self.pick(alike if alike and self.rng.random() < 0.6 else pool), shape)

    def fitted(self, x, shape):
        (rows, columns), size, has = shape, math.prod(shape), math.prod(x.shape)
        if x.shape == shape:
            return x
        if x.shape == shape[::-1]:
            code = f"{x}.T"
        elif x.shape[0] >= rows and x.shape[1] >= columns:
            code = f"{x}[-{rows}:, :{columns}]"
        elif all(old in (1, new) for old, new in zip(x.shape, shape, strict=True)):
            code = f"{x}.expand{shape}"
        else:
            self.freeze(x)
            repeat = f".repeat({-(-size // has)})" if has < size else ""
            code = f"{x}.flatten(){repeat}[:{size}].reshape{shape}"
        return dataclasses.replace(x, code=code, shape=shape)

    def freeze(self, *values):
        for x in values:
            x.memory.is_writable = False

    def axis_of(self, x):
        axis = self.rng.randrange(2)
        return axis, x.shape[axis]

    def distinct_indices(self, count, size):
        """They depend on the argument `at`, so a compiler cannot know them."""
        stride = self.rng.choice([n for n in range(1, size + 1) if math.gcd(n, size) == 1])
        start = f"at[{self.rng.randrange(len(self.scope['at']))}]"
        return f"(({start} + {stride} * torch.arange({count}, device=x.device)) % {size})"

    def any_indices(self, shape, size):
        return f"({self.fitted(self.pick(is_whole=True), shape)} % {size})"

    def part_of(self, x):
        """A subscript or a method that gives a view in which no element comes twice."""
        (axis, size), rng = self.axis_of(x), self.rng
        start = rng.randrange((size + 1) // 2)
        stop = rng.randint(max(start + 1, size // 2), size)
        return rng.choice(
            [
                along(axis, f"{start}:{stop}"),
                along(axis, f"{start}::{rng.randint(2, 3)}"),
                along(axis, f"{start}") + "[None]",
                f".T{along(1 - axis, f'{start}:')}",
                ".T",
                ".diagonal()[:, None]",
            ]
        )

    # The kinds of line

    def view(self, x):
        self.define(f"{x}{self.part_of(x)}", x, memory=x.memory)

    def reshape(self, x):
        """Whether these share memory may depend on strides, so nothing is written through them."""
        (axis, size), rng, count = self.axis_of(x), self.rng, math.prod(x.shape)
        window = rng.randint(1, min(size, 3))
        rows = rng.choice([n for n in range(1, 65) if count % n == 0])
        code = rng.choice(
            [
                f"{x}.reshape({rows}, -1)",
                f"{x}.T.flatten().view{x.shape}",
                f"{x}{along(axis, '-1:')}.expand{x.shape}",
                f"{x}.unfold({axis}, {window}, {rng.randint(1, 3)}).flatten(1)",
                f"{x}.split({(size + 1) // 2}, {axis})[{rng.choice([0, -1])}]",
            ]
        )
        self.freeze(x)
        self.define(code, x, memory=x.memory)

    def move(self, x):
        (axis, size), rng, other = self.axis_of(x), self.rng, self.operand_for(x, x.shape)
        cut = rng.randrange(size)
        head, tail = along(axis, f":{cut}"), along(axis, f"{cut}:")
        code = rng.choice(
            [
                f"{x}.roll({rng.randint(-5, 5)}, {axis})",
                f"{x}.roll({rng.randint(1, 40)})",
                f"{x}.flip({axis})",
                f"{x}.flatten().flip(0).view{x.shape}",
                f"torch.cat([{x}{tail}, {other}{head}], {axis})",
                f"torch.cat([{other}{tail}, {x}{head}], {axis})",
                f"torch.stack([{x}, {other}], {axis}).flatten({axis}, {axis + 1}){along(axis, f':{size}')}",
                None,
            ]
        )
        if code or size == 1:
            self.define(code or f"{x}.clone()", x, other)
        else:
            ends = [along(axis, "1:"), along(axis, ":-1")]
            rng.shuffle(ends)
            self.run(f"{self.define(f'{x}.clone()', x)}{ends[0]} = {x}{ends[1]}")

    def indexed_read(self, x):
        (axis, size), rng = self.axis_of(x), self.rng
        rows = self.any_indices((1, size), size) + "[0]"
        code = rng.choice(
            [
                f"{x}{along(axis, rows)}",
                f"{x}{along(axis, f'{self.distinct_indices(size, size)} - {size}')}",
                f"{x}.index_select({axis}, {rows})",
                f"{x}.gather({axis}, {self.any_indices(x.shape, size)})",
                f"{x}[{self.any_indices(x.shape, x.shape[0])}, {self.any_indices(x.shape, x.shape[1])}]",
            ]
        )
        self.freeze(x)
        self.define(code, x)

    def writable(self, x):
        if x.memory.is_writable and self.rng.random() < 0.7:
            return x
        return self.define(self.rng.choice([f"{x}.clone()", f"{x} + 1", f"-{x}"]), x)

    def indexed_write(self, x):
        (axis, size), rng = self.axis_of(x), self.rng
        in_place = "_" * (rng.random() < 0.5)
        x = self.writable(x) if in_place else x
        count = rng.randint(1, min(size, 5)) if rng.random() < 0.6 else rng.randint(1, size)
        shape = (count, x.shape[1]) if axis == 0 else (x.shape[0], count)
        start = rng.randint(0, size - count)
        own = dataclasses.replace(x, code=f"{x}{along(axis, f'{start}:{start + count}')}")
        source = own if rng.random() < 0.4 else self.operand_for(x, shape)
        # Torch leaves it undefined what a write reads from the memory that it writes.
        new = (
            f"{source}.clone()" if source.memory is x.memory and (in_place or rng.random() < 0.5) else source
        )
        rows = self.distinct_indices(count, size)
        # A sum over repeated indices has no fixed order.
        added = self.any_indices((1, count), size) + "[0]" if x.is_whole or not x.is_exact else rows
        spread = f"{rows}{'[:, None]' if axis == 0 else '[None]'}.expand{shape}"
        turn = ".T" * axis
        code = rng.choice(
            [
                f"{x}{turn}.index_put{in_place}(({rows},), {new}{turn}){turn}",
                f"{x}{turn}.index_put{in_place}(({added},), {new}{turn}, accumulate=True){turn}",
                f"{x}{turn}.index_put{in_place}(({rows},), x.new_ones((), dtype={x}.dtype)){turn}",
                f"{x}.index_copy{in_place}({axis}, {rows}, {new})",
                f"{x}.index_add{in_place}({axis}, {added}, {new})",
                f"{x}.scatter{in_place}({axis}, {spread}, {new})",
                f"{x}.scatter_add{in_place}({axis}, {spread}, {new})",
            ]
        )
        self.freeze(*([] if source.memory is x.memory else [source]))
        if not in_place:
            self.define(code, x, source)
        else:
            self.run(f"{x}{turn}[{rows}] = {new}{turn}" if rng.random() < 0.3 else code)

    def write_in_place(self, x):
        x, rng = self.writable(x), self.rng
        part = f"{x}{self.part_of(x)}"
        source = self.operand_for(x, tuple(eval(part, self.scope).shape))
        new = f"{source}.clone()" if source.memory is x.memory else source
        calls = [f"copy_({new})", f"add_({new})", f"sub_({new})", "mul_(2)", "neg_()", "zero_()", "fill_(1)"]
        self.run(f"{part}.{rng.choice(calls)}")

    def arithmetic(self, x):
        other, rng = self.operand_for(x, x.shape), self.rng
        if x.is_whole:
            code = rng.choice([f"{x} + {other}", f"({x} * 3 - {other}) % {MODULUS}", f"{x} ^ {other}"])
            self.define(code)
        elif rng.random() < 0.5:
            self.define(
                rng.choice([f"{x} + {other}", f"{x} * 0.5 - {other}", f"{x} * 1", f"{x} + 0"]), x, other
            )
        else:
            code = rng.choice(
                [
                    f"{x} * {other}",
                    f"0.9 * {x} + 0.3 * {other}",
                    f"{x} / (1 + {other} * {other})",
                    f"{x}.tanh()",
                    f"{x}.sin() + {other}.sigmoid()",
                ]
            )
            self.freeze(x, other, self.define(code, is_exact=False, memory=Memory(False)))

    def reduction(self, x):
        axis = self.rng.randrange(2)
        exact = [f"{x}.amax({axis}, keepdim=True) - {x}", f"{x}.amin({axis}, keepdim=True)"]
        sums = [f"{x}.sum({axis}, keepdim=True)", f"{x} - {x}.sum()", f"{x}.cumsum({axis})"]
        means = [f"{x} - {x}.mean({axis}, keepdim=True)", f"{x} - {x}.mean()", f"{x}.softmax({axis}) * 4"]
        code = self.rng.choice(exact * x.is_exact + sums + means * (not x.is_whole))
        self.freeze(x)
        self.define(
            f"({code}) % {MODULUS}" if x.is_whole else code, is_exact=code in exact, memory=Memory(False)
        )

    def product(self, _):
        left = self.pick(is_whole=False)
        columns = self.rng.choice([1, left.shape[1], left.shape[1], 19])
        if left.shape[1] > 64:
            left = self.fitted(left, (left.shape[0], 64))
        right = self.fitted(self.pick(is_whole=False), (left.shape[1], min(columns, 64)))
        self.freeze(left, right)
        self.define(f"{left} @ {right}", is_exact=False)

    def choice(self, x):
        left = self.fitted(self.pick(is_exact=True), x.shape)
        right = self.rng.choice([self.operand_for(left, x.shape), 40 if left.is_whole else 0.25])
        condition, other = (
            f"{left} {self.rng.choice(['<', '>=', '!='])} {right}",
            self.operand_for(x, x.shape),
        )
        codes = [f"torch.where({condition}, {x}, {other})", f"{x}.masked_fill({condition}, 1)"]
        kinks = [f"torch.maximum({x}, {other})", f"{x}.abs()", f"{x}.relu()"]
        self.freeze(x, other)
        self.define(self.rng.choice(codes * 2 + kinks * x.is_exact), x, other, memory=Memory(False))

    def round_trip(self, _):
        """It is detached, since it would round the gradient too, which is not exact."""
        x = self.pick(is_exact=True, is_whole=False)
        rounded = f"{x}.detach().{self.rng.choice(['half', 'bfloat16'])}().to(x.dtype)"
        self.define(self.rng.choice([rounded, f"({x} - {rounded}) * 64"]), x)


def along(axis, subscript):
    return f"[:, {subscript}]" if axis else f"[{subscript}]"
