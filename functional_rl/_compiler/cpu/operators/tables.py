"""The two ways to teach the back end an operator, by its name. Either may return `NotImplemented`.

A primitive is `fn(builder, like, *args)`. It gets views, and gives a view for each `Form` in `like`. A
decomposition is ordinary torch code with the operator's own arguments, which is traced in its place. Its name
may go on to say which overload it is for, as in `trace.default`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from functional_rl._base.tracer.shapes import mapped
from functional_rl._compiler.cpu.expressions import HALVES
from functional_rl._compiler.cpu.statements import View

Operand = View | float
Fn = TypeVar("Fn", bound=Callable[..., object])

PRIMITIVES: dict[str, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def primitive(*names: str) -> Callable[[Fn], Fn]:
    def register(fn: Fn) -> Fn:
        PRIMITIVES.update(dict.fromkeys(names, fn))
        return fn

    return register


def decomposition(*names: str, widen: bool = False) -> Callable[[Fn], Fn]:
    """With `widen`, tensors of half precision arrive as float32, and only the results are rounded."""

    def register(fn: Fn) -> Fn:
        DECOMPOSITIONS.update(dict.fromkeys(names, functools.partial(_widened, fn) if widen else fn))
        return fn

    return register


def _widened(fn: Callable[..., object], *args: object, **kwargs: object) -> object:
    args, kwargs = mapped(lambda x: x.float() if x.dtype in HALVES else x, Tensor, (args, kwargs))
    return fn(*args, **kwargs)
