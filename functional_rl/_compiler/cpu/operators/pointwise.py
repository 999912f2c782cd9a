"""Operators that work element by element, each as a formula over arguments of their common dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from functional_rl._base.tracer.shapes import Form, found
from functional_rl._compiler.cpu.building import Builder
from functional_rl._compiler.cpu.expressions import (
    HALVES,
    Expression,
    Index,
    apply,
    cast,
    constant,
    where,
    working,
)
from functional_rl._compiler.cpu.operators.tables import PRIMITIVES, Operand, primitive
from functional_rl._compiler.cpu.statements import View

Formula = Callable[..., Expression]
exp, log1p, tanh = (functools.partial(apply, name) for name in ("exp", "log1p", "tanh"))


def common_dtype(*operands: Operand | None) -> torch.dtype:
    """Torch's promotion: tensors with axes come first, then those without, and then Python's numbers."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    for x in operands:
        if isinstance(x, View):
            ranks[not x.shape].append(x.dtype)
        elif x is not None:
            ranks[2].append(numbers[type(x)])
    first, *others = (functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes)
    for dtype in others:
        first = dtype if _kind(dtype) > _kind(first) else first
    return first


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def element(x: Operand | None, indices: list[Index], dtype: torch.dtype) -> Any:
    """A tensor's element or a number, in the dtype. None stays None."""
    if not isinstance(x, View):
        return None if x is None else constant(x, dtype)
    return x.at(indices) if x.dtype == dtype else cast(x.at(indices), dtype)


def _define(formulas: dict[str, Formula], operands: int, *, exact: bool = False) -> None:
    """The first arguments are `operands`, and the formula gets the rest as they are.

    For formulas that are `exact`, a Python number is not rounded to half precision first.
    """

    def lower(
        formula: Formula, builder: Builder, like: Form, *args: Operand | None, **options: object
    ) -> object:
        dtype = common_dtype(*args[:operands])
        # As for the sine of an integer, or its product with 0.5.
        if like.dtype.is_floating_point and not any(x.dtype.is_floating_point for x in found(View, args)):
            dtype = like.dtype
        if dtype in HALVES and options.get("rounding_mode") == "trunc":
            return NotImplemented  # Torch rounds the quotient first.

        def value(indices: list[Index]) -> Expression:
            given = [
                element(x, indices, working(dtype) if exact and not getattr(x, "shape", ()) else dtype)
                for x in args[:operands]
            ]
            return formula(*given, *args[operands:], **options)

        return builder.map(like, value)

    for names, formula in formulas.items():
        PRIMITIVES.update(dict.fromkeys(names.split(), functools.partial(lower, formula)))


def _same(names: str) -> dict[str, Formula]:
    return {name: functools.partial(apply, name) for name in names.split()}


def _truth(x: Expression) -> Expression:
    return cast(x, torch.bool)


def _scaled(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else x * factor


def _divisor(x: Expression) -> Expression:
    return x if x.dtype.is_floating_point else apply("nonzero", x)


def _divided(x: Expression, y: Expression, rounding_mode: str | None = None) -> Expression:
    if rounding_mode is None:
        return x / y
    return apply("floor_divide" if rounding_mode == "floor" else "trunc_divide", x, _divisor(y))


def _power(x: Expression, y: Expression) -> Expression:
    exponent = y.number if y.op == "constant" else None
    if exponent in (1, 2, 3):
        return functools.reduce(Expression.__mul__, [x] * int(exponent))
    if exponent in (-1, -2) and x.dtype.is_floating_point:
        return 1 / _power(x, constant(-exponent, x.dtype))
    if exponent in (0.5, -0.5):
        return apply("sqrt", x) if exponent > 0 else 1 / apply("sqrt", x)
    return apply("pow", x, y)


def _clamped(x: Expression, low: Expression | None = None, high: Expression | None = None) -> Expression:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _rounding(name: str) -> Formula:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


def _round(x: Expression, decimals: int = 0) -> Expression:
    if decimals < 0:
        return apply("nearbyint", x / 10.0**-decimals) * 10.0**-decimals
    return apply("nearbyint", x * 10.0**decimals) / 10.0**decimals if decimals else _rounding("nearbyint")(x)


def _is_infinite(x: Expression) -> Expression:
    return (
        apply("eq", apply("abs", x), math.inf) if x.dtype.is_floating_point else constant(False, torch.bool)
    )


def _sigmoid(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    soft = log1p(exp(_scaled(x, beta)))
    return where(_scaled(x, beta) > threshold, x, soft if beta == 1 else soft / beta)


def _softplus_slope(gradient: Expression, x: Expression, beta: float, threshold: float) -> Expression:
    grown = exp(_scaled(x, beta))
    return where(_scaled(x, beta) > threshold, gradient, gradient * grown / (grown + 1))


def _elu(x: Expression, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expression:
    return where(x <= 0, _scaled(apply("expm1", _scaled(x, input_scale)), alpha * scale), _scaled(x, scale))


def _elu_slope(
    gradient: Expression, x: Expression, alpha: float, scale: float, input_scale: float, is_result: bool
) -> Expression:
    below = x + alpha * scale if is_result else _scaled(exp(_scaled(x, input_scale)), alpha * scale)
    return where(x <= 0, gradient * _scaled(below, input_scale), _scaled(gradient, scale))


_ROOT_OF_2_OVER_PI, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Expression, approximate: str) -> Expression:
    if approximate == "tanh":
        return tanh(_ROOT_OF_2_OVER_PI * (x + _GELU_CUBIC * (x * x * x)))
    return apply("erf", x * math.sqrt(0.5))


def _gelu_slope(gradient: Expression, x: Expression, approximate: str = "none") -> Expression:
    gate = _gelu_gate(x, approximate)
    rise = (1 - gate * gate) * (1 + 3 * _GELU_CUBIC * (x * x)) if approximate == "tanh" else exp(x * x * -0.5)
    return gradient * (0.5 * (1 + gate) + x * rise * (0.5 * _ROOT_OF_2_OVER_PI))


def _log_add_exp(x: Expression, y: Expression) -> Expression:
    total = apply("max", x, y) + log1p(exp(-apply("abs", x - y)))
    return where(_is_infinite(x) & apply("eq", x, y), x, total)


def _plus_product(x: Expression, y: Expression, z: Expression, value: float = 1) -> Expression:
    return x + _scaled(y, value) * z


def _plus_quotient(x: Expression, y: Expression, z: Expression, value: float = 1) -> Expression:
    return x + _scaled(y, value) / z


def _lerp(start: Expression, end: Expression, weight: Expression) -> Expression:
    gap = end - start
    return where(apply("abs", weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


_define(
    {
        **_same("neg relu"),
        "abs": lambda x: apply("abs", x) if x.dtype.is_signed else x,
        **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
        "round": _round,
        "frac": lambda x: x - apply("trunc", x),
        "sign sgn": lambda x: x if x.dtype == torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
        "bitwise_not": functools.partial(apply, "invert"),
        "logical_not": lambda x: apply("not", _truth(x)),
        "isnan": lambda x: apply("ne", x, x),
        "isinf": _is_infinite,
        "hardtanh": lambda x, low=-1, high=1: apply("min", apply("max", x, low), high),
        "hardshrink": lambda x, limit=0.5: where(apply("abs", x) <= limit, 0, x),
        "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
        "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
        "softplus": _softplus,
        "elu": _elu,
        "silu": lambda x: x / (1 + exp(-x)),
        "mish": lambda x: x * tanh(log1p(exp(x))),
        "gelu": lambda x, approximate="none": x * 0.5 * (1 + _gelu_gate(x, approximate)),
    },
    operands=1,
)
_define(
    {
        **_same("exp expm1 exp2 log log1p log2 log10 sqrt erf erfc lgamma"),
        **_same("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"),
        "rsqrt": lambda x: 1 / apply("sqrt", x),
        "reciprocal": lambda x: 1 / x,
        "sigmoid": _sigmoid,
    },
    operands=1,
)
_define(
    {
        **_same("eq ne lt le"),
        "gt": Expression.__gt__,
        "ge": Expression.__ge__,
        "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
        "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
        "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
        "remainder": lambda x, y: apply("remainder", x, _divisor(y)),
        "fmod": lambda x, y: apply("fmod", x, _divisor(y)),
        "maximum clamp_min": functools.partial(apply, "max"),
        "minimum clamp_max": functools.partial(apply, "min"),
        "bitwise_and": Expression.__and__,
        "bitwise_or": Expression.__or__,
        "bitwise_xor": functools.partial(apply, "xor"),
        "bitwise_left_shift __lshift__": functools.partial(apply, "shift_left"),
        "bitwise_right_shift __rshift__": functools.partial(apply, "shift_right"),
        "logical_and": lambda x, y: _truth(x) & _truth(y),
        "logical_or": lambda x, y: _truth(x) | _truth(y),
        "logical_xor": lambda x, y: apply("xor", _truth(x), _truth(y)),
        "pow": _power,
        "logaddexp": _log_add_exp,
        "threshold_backward": lambda gradient, x, threshold: (
            apply("relu_slope", gradient, x) if threshold == 0 else where(x <= threshold, 0, gradient)
        ),
        "tanh_backward": functools.partial(apply, "tanh_slope"),
        "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
        "hardtanh_backward": lambda gradient, x, low, high: where((x <= low) | (x >= high), 0, gradient),
        "leaky_relu_backward": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
        "softplus_backward": _softplus_slope,
        "gelu_backward": _gelu_slope,
    },
    operands=2,
)
_define(
    {"mul": Expression.__mul__, "floor_divide": functools.partial(_divided, rounding_mode="floor")},
    2,
    exact=True,
)
_define({"div": _divided}, operands=2, exact=True)
_define({"lerp": _lerp}, operands=3, exact=True)
_define(
    {
        **_same("atan2 hypot copysign"),
        "xlogy": lambda x, y: where(apply("eq", x, 0) & apply("eq", y, y), 0, x * apply("log", y)),
    },
    operands=2,
)
_define({"clamp": _clamped, "addcmul": _plus_product, "addcdiv": _plus_quotient}, operands=3)


@primitive("elu_backward")
def _elu_backward(builder: Builder, like: Form, gradient: View, *more: Any) -> View:
    *options, x = more
    return builder.map(like, lambda i: _elu_slope(gradient.at(i), x.at(i), *options))


@primitive("where")
def _where(builder: Builder, like: Form, condition: View, x: Operand, y: Operand) -> View:
    return builder.map(
        like, lambda i: where(_truth(condition.at(i)), element(x, i, like.dtype), element(y, i, like.dtype))
    )


@primitive("masked_fill")
def _masked_fill(builder: Builder, like: Form, x: View, mask: View, value: Operand) -> View:
    return _where(builder, like, mask, value, x)
