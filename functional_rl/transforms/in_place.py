"""`InPlace`: how the library's own loops run their pure functions, over buffers that are set up once."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch

from functional_rl import tree
from functional_rl._compiler import resident
from functional_rl._scan.layout import like
from functional_rl.transforms.jit import announce, jit_is_disabled
from functional_rl.tree import Tree

# The names of functions, each with the number of times in a row that it is played.
Order = tuple[tuple[str, int], ...]
# By name, each function with its buffers.
Functions = Mapping[str, tuple[Callable[[Tree], Tree], Tree]]
Context = Callable[[], contextlib.AbstractContextManager[object]]
_KEPT_ORDERS = 32


class InPlace:
    """Each function overwrites its own tree of buffers with its result. The trees may share tensors.

    `stored` names all that a function depends on besides its buffers' shapes, where that is known. Without
    `jit`, each function is called inside `eagerly()`.
    """

    def __init__(
        self,
        functions: Functions,
        stored: Mapping[str, object],
        eagerly: Context = contextlib.nullcontext,
    ) -> None:
        self._resident = {
            name: resident.InPlaceFunction(fn, buffers, stored.get(name) and (name, stored[name]), announce)
            for name, (fn, buffers) in ({} if jit_is_disabled() else functions).items()
        }
        make = (
            functools.partial(_compiled, self._resident)
            if self._resident
            else functools.partial(_eager, functions, eagerly)
        )
        self.sequence = functools.lru_cache(_KEPT_ORDERS)(make)

    def refresh(self) -> bool:
        """Catch up with Python values that the functions close over. Return whether one had changed."""
        changed = [fn for fn in self._resident.values() if fn.refresh()]
        if changed:
            self.sequence.cache_clear()
        return bool(changed)


def _compiled(functions: Mapping[str, resident.InPlaceFunction], order: Order) -> Callable[[], None]:
    return resident.sequence([(functions[name], count) for name, count in order if count])


def _eager(functions: Functions, eagerly: Context, order: Order) -> Callable[[], None]:
    def play() -> None:
        for fn, buffers in (functions[name] for name, count in order for _ in range(count)):
            with eagerly():
                result = fn(buffers)
            overwrite(buffers, like(buffers, result, "a run's functions must return a state"))

    return play


def overwrite(buffers: Tree, values: Tree) -> None:
    """Copy `values` in. They may be views of the buffers."""
    pairs = zip(tree.leaves(buffers), tree.leaves(values), strict=True)
    with torch.no_grad():
        for buffer, value in [(old, new.clone()) for old, new in pairs if old is not new]:
            buffer.copy_(value)


def own_copy(value: tree.T) -> tree.T:
    """Buffers that share no memory with anything, or with each other."""
    return tree.map(lambda x: x.detach().clone(memory_format=torch.contiguous_format), value)
