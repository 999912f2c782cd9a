"""Writes a body as C++, which needs only `cpp/prelude.h`.

Arithmetic on float32 is written for whole vectors, so its speed does not depend on the compiler's analysis.
Whatever else the innermost loop does, such as looking up an index, is done lane by lane.
"""

import functools
from collections import defaultdict

import torch

from functional_rl._compiler.cpu.bodies import Address, Body, Operation
from functional_rl._compiler.cpu.expressions import C_TYPES
from functional_rl._compiler.cpu.nests import Nest, nest_of

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_OUR_OWN = "abs sqrt exp expm1 log log1p sin cos tanh erf relu"
_FROM_C = (
    "floor ceil trunc nearbyint exp2 log2 log10 erfc lgamma tan asin acos atan sinh cosh asinh acosh atanh"
)
# Each is written in the same way for a number and for a vector.
_FOR_VECTORS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{name: f"{name}_of({{0}})" for name in _OUR_OWN.split()},
    **{name: f"{name}_of({{0}}, {{1}})" for name in ("max", "min", "relu_slope", "tanh_slope")},
    "neg": "-{0}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "to_bfloat": "to_bfloat({0})",
}
_FOR_NUMBERS = {
    **_FOR_VECTORS,
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in _FROM_C.split()},
    **{name: f"__builtin_{name}{{f}}({{0}}, {{1}})" for name in ("atan2", "hypot", "copysign")},
    **{
        name: f"{name}_of<{{type}}>({{0}}, {{1}})"
        for name in ["pow", "fmod", "remainder", "floor_divide", "trunc_divide", "shift_left", "shift_right"]
    },
    "invert": "~{0}",
    "cast": "({type}){0}",
    "to_half": "to_half({0})",
    "checked": "{0}; if ((uint64){0} >= (uint64){1}) return BAD_INDEX",
    "nonzero": "{0}; if (!{0}) return ZERO_DIVISOR",
}
_MOST_UNROLLED = 8
_UNROLL = f'_Pragma("GCC unroll {_MOST_UNROLLED}")'
_IN_MEMORY = C_TYPES | {torch.bool: "uint8"}


@functools.lru_cache(4096)
def rendered(body: Body, widest: int) -> tuple[str, bool]:
    """The kernel, for vectors of up to `widest` floats, and whether threads can share its work."""
    nest = nest_of(body, widest)
    return _Kernel(body, nest).source(), nest.shared is not None


def _neutral(combine: str, dtype: torch.dtype) -> str:
    if combine in ("max", "min"):
        if dtype.is_floating_point:
            return "-" * (combine == "max") + "__builtin_inff()"
        limits = torch.iinfo(dtype)
        return f"({limits.min + 1}LL - 1)" if combine == "max" else f"{limits.max}LL"
    return "1" if combine in ("mul", "and") else "0"


class _Kernel:
    def __init__(self, body: Body, nest: Nest) -> None:
        self.body, self.nest, self.operations = body, nest, body.operations
        self.inner = nest.order[-1] if nest.order else None
        # A reduction along the innermost axis keeps its sum in a register. Any other adds to memory.
        self.in_register = self.inner in nest.reduced
        # A short row of sums stays in so many registers.
        self.held = 0
        if nest.reduced and self.inner not in (*nest.reduced, nest.shared) and nest.lanes > 1:
            assert self.inner is not None
            vectors, rest = divmod(body.shape[self.inner], nest.lanes)
            self.held = vectors * (vectors <= _MOST_UNROLLED and not rest and self.is_for_vectors(-1))
        self.at_depth: dict[int, list[int]] = defaultdict(list)
        for i, x in enumerate(self.operations):
            depth = max((nest.order.index(axis) + 1 for axis in nest.needs[i]), default=0)
            self.at_depth[len(nest.order) if x.op == "store" else depth].append(i)
        self.varying = self.at_depth[len(nest.order)]

    def source(self) -> str:
        lines = ["KERNEL {"]
        for i, dtype in enumerate(self.body.pointers):
            lines += [f"{_IN_MEMORY[dtype]}* p{i} = ({_IN_MEMORY[dtype]}*)a[{i}];"] if dtype else []
        return "\n".join([*lines, *self.block(0), "return DONE; }"])

    def block(self, depth: int) -> list[str]:
        """All that happens inside the outermost `depth` loops."""
        order, combine = self.nest.order, self.body.combine
        lines = [self.for_a_number(i) for i in self.at_depth[depth]]
        if depth == len(order):
            return lines
        axis = order[depth]
        loop = self.innermost() if axis == self.inner else [self.header(axis), *self.block(depth + 1), "}"]
        if not self.nest.reduced or axis != next(x for x in order if x in self.nest.reduced):
            return lines + loop
        assert combine and self.inner is not None
        store, lanes = self.operations[-1], self.nest.lanes
        neutral, cell = _neutral(combine, store.dtype), self.cell(store)
        if self.held:
            i = f"i{self.inner}"
            each = f"{_UNROLL} for (int64 {i} = 0; {i} < {self.held * lanes}; {i} += {lanes})"
            own = f"sums[{i} / {lanes}]"
            lines += [
                f"float{lanes} sums[{self.held}];",
                f"{each} {own} = spread<float{lanes}>((float){neutral});",
            ]
            return [*lines, *loop, f"{each} store(&{cell}, {own});"]
        if not self.in_register:
            return [*lines, f"{self.header(self.inner)} {cell} = {neutral}; }}", *loop]
        lines.append(f"{C_TYPES[store.dtype]} sum = {neutral};")
        if lanes == 1:
            return [*lines, *loop, f"{cell} = sum;"]
        total = f"folded(sums, [](auto x, auto y) {{ return {_FOR_VECTORS[combine].format('x', 'y')}; }})"
        if self.body.shape[self.inner] % lanes:
            total = _FOR_VECTORS[combine].format(total, "sum")
        return [*lines, f"float{lanes} sums = spread<float{lanes}>(sum);", *loop, f"{cell} = {total};"]

    def bounds(self, axis: int) -> tuple[str, str]:
        size = self.body.shape[axis]
        if axis != self.nest.shared:
            return "0", str(size)
        # A share starts on a whole vector, so an element is computed alike on any number of threads.
        unit = 16 if axis == self.inner else 1
        return f"share({size}, {unit}, part, parts)", f"share({size}, {unit}, part + 1, parts)"

    def header(self, axis: int) -> str:
        first, last = self.bounds(axis)
        return f"for (int64 i{axis} = {first}, n = {last}; i{axis} < n; i{axis}++) {{"

    def innermost(self) -> list[str]:
        axis, lanes = self.inner, self.nest.lanes
        assert axis is not None
        one_by_one = [*map(self.for_a_number, self.varying), "}"]
        if lanes == 1:
            is_independent = not self.body.combine and not self.operations[-1].address.products  # type: ignore[union-attr]
            return [*["INDEPENDENT"] * is_independent, self.header(axis), *one_by_one]
        (first, last), (before, inside) = self.bounds(axis), self.for_vectors()
        lines = [*before, f"int64 i{axis} = {first}; const int64 end = {last};"]
        is_short = self.body.shape[axis] <= _MOST_UNROLLED * lanes and len(inside) <= _MOST_UNROLLED
        lines += [_UNROLL] * bool(self.held or (is_short and self.in_register))
        lines += [f"for (; i{axis} + {lanes} <= end; i{axis} += {lanes}) {{", *inside, "}"]
        if self.body.shape[axis] % lanes:
            lines += [f"for (; i{axis} < end; i{axis}++) {{", *one_by_one]
        return lines

    def address(self, address: Address, names: dict[int, str] | None = None) -> str:
        """With `names`, it is for one lane of a vector."""
        terms = [
            (f"(i{axis} + l)" if names is not None and axis == self.inner else f"i{axis}")
            + f" * {step}" * (step != 1)
            for axis, step in enumerate(address.steps)
            if step
        ]
        terms += [
            f"{(names or {}).get(value, f't{value}')} * t{factor}" for value, factor in address.products
        ]
        return " + ".join(terms + [str(address.offset)] * bool(address.offset or not terms))

    def cell(self, x: Operation, names: dict[int, str] | None = None) -> str:
        assert x.address
        return f"p{x.detail}[{self.address(x.address, names)}]"

    def for_a_number(self, i: int, names: dict[int, str] | None = None) -> str:
        x, combine = self.operations[i], self.body.combine
        kind, args = C_TYPES[x.dtype], [(names or {}).get(arg, f"t{arg}") for arg in x.args]
        if x.op == "store":
            if not combine:
                return f"{self.cell(x, names)} = {args[0]};"
            cell, own = (
                "sum" if self.in_register else self.cell(x, names),
                C_TYPES[self.operations[x.args[0]].dtype],
            )
            return f"{cell} = {_FOR_NUMBERS[combine].format(f'({own}){cell}', *args)};"
        if x.op == "load":
            value = self.cell(x, names)
        elif x.address:
            value = self.address(x.address, names)
        elif x.op == "literal":
            value = str(x.detail)
        elif x.op == "given":
            value = f"bits_as<double>(a[{x.detail}])" if x.dtype.is_floating_point else f"a[{x.detail}]"
        else:
            value = _FOR_NUMBERS[x.op].format(*args, type=kind, f="f" * (x.dtype == torch.float32))
        return f"const {kind} t{i} = {value};"

    def is_for_vectors(self, i: int) -> bool:
        x = self.operations[i]
        if x.op not in ("load", "store"):
            dtypes = {x.dtype, *(self.operations[arg].dtype for arg in x.args)}
            return x.op in _FOR_VECTORS and dtypes <= {torch.float32, torch.bool}
        assert x.address and self.inner is not None
        if x.op == "store" and self.in_register:
            return True
        is_regular = all(self.inner not in self.nest.needs[value] for value, _ in x.address.products)
        is_float = self.body.pointers[x.detail] == torch.float32
        return is_float and is_regular and (x.op == "load" or x.address.steps[self.inner] == 1)

    def for_vectors(self) -> tuple[list[str], list[str]]:
        """The lines before the loop and inside it. Even stages go lane by lane, odd ones by vector."""
        stages: dict[int, int] = {}
        for i in self.varying:
            # Every load comes before the stores.
            is_store = self.operations[i].op == "store"
            earlier = (
                [j for j in stages if self.operations[j].op != "store"]
                if is_store
                else self.operations[i].inputs
            )
            stage = max((stages.get(j, 0) for j in earlier), default=0)
            stages[i] = stage + (stage % 2 != self.is_for_vectors(i))
        crossing = {
            j for i in stages for j in self.operations[i].inputs if stages.get(j, stages[i]) != stages[i]
        }
        in_vectors = {j for i in stages if stages[i] % 2 for j in self.operations[i].args}
        before = [
            self.as_vector(j, f"spread<{self.vector(j)}>({self.lane(j)})")
            for j in sorted(in_vectors - {*stages})
        ]
        inside: list[str] = []
        for stage in sorted({*stages.values()}):
            own = [i for i in stages if stages[i] == stage]
            if stage % 2:
                inside += map(self.for_a_vector, own)
                continue
            names = {j: self.in_lane(j, stages[j] % 2) for j in crossing if stages[j] < stage}
            kept = [i for i in own if i in crossing]
            inside += [f"{self.lane_type(i)} s{i}[{self.nest.lanes}];" for i in kept]
            inside += [
                f"for (int64 l = 0; l < {self.nest.lanes}; l++) {{",
                *(self.for_a_number(i, names) for i in own),
            ]
            inside += [*(f"s{i}[l] = {self.lane(i)};" for i in kept), "}"]
            inside += [self.as_vector(i, f"load<{self.vector(i)}>(s{i})") for i in kept if i in in_vectors]
        return before, inside

    def vector(self, i: int) -> str:
        return f"{'mask' if self.operations[i].dtype == torch.bool else 'float'}{self.nest.lanes}"

    def as_vector(self, i: int, value: str) -> str:
        return f"const {self.vector(i)} v{i} = {value};"

    def lane_type(self, i: int) -> str:
        return "int32" if self.operations[i].dtype == torch.bool else C_TYPES[self.operations[i].dtype]

    def lane(self, i: int) -> str:
        """In a vector, true has all its bits set."""
        return f"-(int32)t{i}" if self.operations[i].dtype == torch.bool else f"t{i}"

    def in_lane(self, i: int, is_vector: int) -> str:
        name = f"{'v' if is_vector else 's'}{i}[l]"
        return f"({name} != 0)" if self.operations[i].dtype == torch.bool else name

    def for_a_vector(self, i: int) -> str:
        x, combine = self.operations[i], self.body.combine
        args = [f"v{arg}" for arg in x.args]
        if not x.address:
            return self.as_vector(i, _FOR_VECTORS[x.op].format(*args))
        assert self.inner is not None
        pointer, step = f"&{self.cell(x)}", x.address.steps[self.inner]
        loaded = f"load<{self.vector(i)}>({pointer}{'' if step == 1 else f', {step}'})"
        if x.op == "load":
            return self.as_vector(i, loaded)
        if self.in_register or self.held:
            own = f"sums[i{self.inner} / {self.nest.lanes}]" if self.held else "sums"
            return f"{own} = {_FOR_VECTORS[str(combine)].format(own, *args)};"
        return f"store({pointer}, {_FOR_VECTORS[combine].format(loaded, *args) if combine else args[0]});"
