"""Works out the shapes, strides and dtypes of an operator's results.

On the CPU, a small operator of torch's own is simply run on made-up numbers. That is exact, and gives eager's
errors. Torch's fake tensors do the rest; they take seconds to import.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_rl._base.errors import InputError

aten = torch.ops.aten
Operator = torch._ops.OpOverload
Keywords = Mapping[str, object]

_MOST_ELEMENTS = 1 << 22
_MOST_REMEMBERED = 20_000
# They touch little of their first argument, which may be a whole replay.
_SPARING = (aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.index_put_.default)
_remembered: dict[object, "Results"] = {}


class Form(NamedTuple):
    """All that is known of a tensor without values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Form":
        if x.layout != torch.strided:
            raise InputError("jit works on plain tensors, but the function uses a sparse or nested one")
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device)

    @property
    def span(self) -> int:
        """How many elements its memory needs."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def mapped(fn: Callable[[Any], object], kind: type, value: object) -> Any:
    """An operator's arguments or results, with `fn` applied to those of this kind."""
    if isinstance(value, kind):
        return fn(value)
    if isinstance(value, dict):
        return {name: mapped(fn, kind, x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(fn, kind, x) for x in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def found(kind: type, value: object) -> list[Any]:
    """Those of an operator's arguments or results that are of this kind."""
    items: list[Any] = []
    mapped(items.append, kind, value)
    return items


class Results(NamedTuple):
    """With `is_doubtful`, the operator failed on made-up numbers, so the call may be invalid."""

    forms: Any
    is_doubtful: bool = False


def results(op: Operator, args: Sequence[object], kwargs: Keywords) -> Results:
    """What the operator returns. Each tensor, given or returned, is a `Form`."""
    key = (op, repr(args), repr(kwargs), torch.get_default_dtype())
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _worked_out(op, args, kwargs)
    return _remembered[key]


def _worked_out(op: Operator, args: Sequence[Any], kwargs: Keywords) -> Results:
    forms = found(Form, (args, kwargs))
    devices = {x.device for x in forms} | {torch.device(str(kwargs.get("device") or "cpu"))}
    if op is aten.index_put.default and args[0].span == math.prod(args[0].shape):
        op = aten.index_put_.default
    if (
        op.namespace not in ("aten", "prims")
        or devices != {torch.device("cpu")}
        or torch.Tag.nondeterministic_seeded in op.tags
        or _size(op, args, forms) > _MOST_ELEMENTS
    ):
        return Results(_on_fake_tensors(op, args, kwargs))
    errors = []
    # Zero is a safe index, and one a safe divisor.
    for whole_number in (0, 1):
        try:
            return Results(_on_made_up_numbers(op, args, kwargs, whole_number))
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
    # The numbers may have been at fault, if they were a mask or offsets, or a matrix to invert.
    if all(x.dtype.is_floating_point for x in forms) and not isinstance(errors[0], torch.linalg.LinAlgError):
        raise errors[0]
    try:
        return Results(_on_fake_tensors(op, args, kwargs), is_doubtful=True)
    except Exception:
        raise errors[0] from None


def _size(op: Operator, args: Sequence[object], forms: list[Form]) -> float:
    """Roughly the number of elements that running the operator would touch."""
    if op in _SPARING:
        return max([1, *(x.span for x in forms[1:])])
    sizes: list[float] = [max(x.span, math.prod(x.shape)) for x in forms]
    if torch.Tag.pointwise in op.tags:
        rank = max([0, *(len(x.shape) for x in forms)])
        padded = [(1,) * (rank - len(x.shape)) + x.shape for x in forms]
        return float(math.prod(max(sizes) for sizes in zip(*padded, strict=True)))
    sizes += [math.prod(x) for x in args if isinstance(x, list) and all(type(size) is int for size in x)]
    if op.overloadpacket in (aten.arange, aten.eye, aten.linspace):
        sizes += [abs(x) ** (2 if op.overloadpacket is aten.eye else 1) for x in found(int | float, args)]  # type: ignore[arg-type]
    if op in (aten.mm.default, aten.bmm.default):
        sizes.append(math.prod(forms[0].shape[:-1]) * forms[1].shape[-1])
    return max([1, *sizes])


def _on_made_up_numbers(op: Operator, args: Sequence[object], kwargs: Keywords, whole_number: int) -> object:
    def made_up(x: Form) -> Tensor:
        if op in _SPARING and x is args[0]:
            return Form.empty(x, "cpu")
        number = 1 if x.dtype.is_floating_point else whole_number
        return torch.full((x.span,), number, dtype=x.dtype, device="cpu").as_strided(x.shape, x.strides)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return mapped(Form.of, Tensor, op(*mapped(made_up, Form, args), **mapped(made_up, Form, kwargs)))


def _on_fake_tensors(op: Operator, args: Sequence[object], kwargs: Keywords) -> object:
    if op.namespace == "functional_rl":
        # Our own operators describe their results in plain code, which spares the import.
        forms, blanks = found(Form, args), mapped(lambda x: x.empty("meta"), Form, args)
        made = op(*blanks, **kwargs) if forms else []
        return mapped(lambda x: Form.of(x)._replace(device=forms[0].device), Tensor, made)
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        args, kwargs = mapped(lambda x: x.empty(x.device), Form, (args, kwargs))
        return mapped(Form.of, Tensor, op(*args, **kwargs))
