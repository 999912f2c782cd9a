"""`trace`: writes down each operator that a function calls.

In the graph, views are the only way to share memory: nothing uses the result of a write. A tensor from
outside is a `get_attr` node, which holds it as `meta["tensor"]`. `meta["line"]` is the user's file and line.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl._base import torch_internals
from functional_rl._base.errors import InputError
from functional_rl._base.tracer import places, shapes, switches
from functional_rl._base.tracer.shapes import Form, Keywords, Operator, found, mapped
from functional_rl._base.tracer.traced import UNREADABLE, Traced, has_values

aten = torch.ops.aten

# They share memory although their schemas do not say so.
_TRUE_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Reads:
    """By id, the closed-over tensors whose values Python has `read`, and those `made` from its numbers."""

    def __init__(self) -> None:
        self.read: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}

    def closed_over(self, values: object) -> dict[int, Tensor]:
        return {id(x): x for x in found(Tensor, values) if has_values(x) and id(x) not in self.made}


class _Borrowed(NamedTuple):
    """A tensor on an array's memory, a copy from when it was last used, and what stands for it."""

    array: Tensor
    seen: Tensor
    traced: Traced


class _Running(threading.local):
    tracer: "Tracer | None" = None


_running = _Running()


def current() -> "Tracer | None":
    """The innermost tracer."""
    return _running.tracer


def trace(fn: Callable[..., object], examples: Sequence[Tensor | Form]) -> fx.Graph:
    """The graph of `fn` for tensors like the examples, which share no memory with each other."""
    tracer = Tracer()
    forms = [x if isinstance(x, Form) else Form.of(x) for x in examples]
    inputs = [tracer.placeholder(x) for x in forms]
    with tracer.running():
        results = fn(*inputs)
    tracer.graph.output(mapped(tracer.node, Tensor, results))
    return tracer.graph


class Tracer(torch_internals.TorchDispatchMode):
    """Inside another trace, it keeps its operators out of that one's graph."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.graph, outer = fx.Graph(), current()
        self.reads: Reads = outer.reads if outer else Reads()
        self._outside: dict[int, fx.Node] = {}
        # Single numbers that follow from constants, which Python may read, with the tensors they came from.
        self._known: dict[fx.Node, tuple[Tensor, dict[int, Tensor]]] = {}
        self._borrowed: dict[torch.UntypedStorage, _Borrowed] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, _running.tracer = current(), self
        try:
            with self, switches.for_tracing():
                yield
            with switches.without_other_modes():
                for borrowed in self._borrowed.values():
                    self._pin_if_changed(borrowed)
        except RuntimeError as error:
            # Some of torch's C++ reads memory without calling an operator.
            if "its data is not allocated" not in str(error):
                raise
            refused = InputError(f"{UNREADABLE}; join tensors with torch.stack, not torch.tensor")
            raise refused.with_traceback(error.__traceback__) from None
        finally:
            _running.tracer = outer

    def placeholder(self, form: Form) -> Traced:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta["val"] = form.empty("meta")
        return Traced(node, form.device)

    def own_node(self, x: Tensor) -> fx.Node | None:
        return x.node if isinstance(x, Traced) and x.node.graph is self.graph else None

    def node(self, x: Tensor) -> fx.Node:
        if (own := self.own_node(x)) is not None:
            return own
        if id(x) not in self._outside:
            node = self._outside[id(x)] = self.graph.create_node("get_attr", f"outside_{len(self._outside)}")
            with torch._C._DisableTorchDispatch():
                node.meta.update(tensor=x, val=_example_of(x), line=places.running_line())
        return self._outside[id(x)]

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Any = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise InputError(
                f"jit cannot trace torch's {op.__name__}; use torch.where, or frl.scan for a loop"
            )
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op.is_view and not isinstance(args[0], Tensor):
            # A tensor that stands for one of Python's numbers arrives as that number.
            return self._lift(op(*args, **kwargs).resolve_conj())
        if _is_composite(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        with torch._C.DisableTorchFunction(), switches.without_other_modes():
            if torch.Tag.data_dependent_output in op.tags:
                return self._read(op, args, kwargs)
            if op is aten.lift_fresh.default:
                return self._lift(args[0])
            if _has_unknown_shape(op, args, kwargs):
                return mapped(self._lift, Tensor, self._read(op, args, kwargs))
            if torch.Tag.inplace_view in op.tags:
                return self._reshape_in_place(op, args, kwargs)
            if self._borrowed:
                self._follow_arrays(found(Traced, (args, kwargs)))
            result = self._record(_TRUE_VIEWS.get(op, op), args, kwargs)
            if self._known:
                self._fold(op, args, kwargs, result)
            return result

    def _record(self, op: Operator, args: Any, kwargs: Keywords) -> Any:
        if op.is_view:
            examples = mapped(lambda x: self.node(x).meta["val"], Tensor, args)
            return self._results(
                self._call(op, args, kwargs), op(*examples, **kwargs), lambda: args[0].device
            )
        given = mapped(Form.of, Tensor, (args, kwargs))
        forms, is_doubtful = shapes.results(op, *given) if op._schema.returns else (None, False)
        if op._schema.is_mutable and torch_internals.returns_argument(op):
            written = found(Tensor, torch_internals.written_arguments(op, args, kwargs))
            for x, form in zip(written, found(Form, forms), strict=True):
                if x.shape != form.shape and isinstance(x, Traced):
                    if x is args[0] or self.node(x).op != "call_function":
                        raise InputError(f"jit cannot follow {op} where it resizes a tensor; make a new one")
                    x.become(self._blank(form).node)
            self._call(op, args, kwargs, is_doubtful)
            return written[0] if isinstance(forms, Form) else tuple(written)
        devices = [x.device for x in found(Form, forms)]
        if isinstance(forms, bool | int | float):
            return forms
        examples = mapped(lambda x: x.empty("meta"), Form, forms)
        return self._results(self._call(op, args, kwargs, is_doubtful), examples, lambda: devices.pop(0))

    def _call(
        self, op: Operator, args: Sequence[object], kwargs: Keywords, is_doubtful: bool = False
    ) -> fx.Node:
        nodes, named_nodes = mapped(self.node, Tensor, (args, kwargs))
        node = self.graph.create_node("call_function", op, nodes, named_nodes, f"n{len(self.graph.nodes)}")
        node.meta.update(line=places.running_line(), is_doubtful=is_doubtful)
        return node

    def _results(self, node: fx.Node, example: object, next_device: Callable[[], torch.device]) -> object:
        node.meta["val"] = example
        if isinstance(example, Tensor):
            return Traced(node, next_device())
        if not isinstance(example, list | tuple):
            return example
        items = []
        for position, x in enumerate(example):
            name = f"n{len(self.graph.nodes)}"
            item = self.graph.create_node("call_function", operator.getitem, (node, position), None, name)
            item.meta["line"] = node.meta["line"]
            items.append(self._results(item, x, next_device))
        return type(example)(items)

    def _blank(self, form: Form) -> Traced:
        options = {"dtype": form.dtype, "device": form.device}
        blank: Traced = self._record(
            aten.empty_strided.default, (list(form.shape), list(form.strides)), options
        )
        return blank

    def _reshape_in_place(self, op: Operator, args: Any, kwargs: Keywords) -> Tensor:
        x: Tensor = args[0]
        if not isinstance(x, Traced) or self.node(x).op != "call_function":
            # It stays a write, which the caller refuses.
            self._call(op, args, kwargs)
        elif view := torch_internals.as_view(op):
            x.become(self._record(view, args, kwargs).node)
        elif op is aten.resize_.default and not x.numel():
            x.become(self._blank(shapes.results(op, *mapped(Form.of, Tensor, (args, kwargs))).forms).node)
        elif op is not aten.resize_.default or list(x.shape) != list(args[1]):
            raise InputError(f"jit cannot follow {op}, which gives a tensor other memory; make a new tensor")
        return x

    def _lift(self, x: Tensor) -> Tensor:
        if isinstance(x, Traced):
            return x
        self.reads.made[id(x)] = x
        copy: Traced = self._record(aten.clone.default, (x,), {})
        if not x.untyped_storage().resizable():
            self._borrowed[copy.node.meta["val"].untyped_storage()] = _Borrowed(x, x.clone(), copy)
        if x.numel() <= 1:
            self._known[copy.node] = x.clone(), {}
        return copy

    def _follow_arrays(self, tensors: Sequence[Traced]) -> None:
        """A tensor made from a NumPy array shares its memory, which the function may have changed since."""
        for memory in (x.node.meta["val"].untyped_storage() for x in tensors):
            if (old := self._borrowed.get(memory)) and self._pin_if_changed(old):
                now = old.array.clone()
                self._borrowed[memory], self.reads.made[id(now)] = old._replace(seen=now), now
                self._fold(aten.copy_.default, (old.traced, now), {}, None)
                self._record(aten.copy_.default, (old.traced, now), {})

    def _pin_if_changed(self, borrowed: "_Borrowed") -> bool:
        """The graph reads an array where it lies, unless that no longer holds what the function saw."""
        array, seen, _ = borrowed
        if torch.allclose(array, seen, 0, 0, equal_nan=True):
            return False
        if (node := self.node(array)).meta["tensor"] is array:
            self.reads.made[id(seen)] = seen
            node.meta.update(tensor=seen, val=_example_of(seen))
        return True

    def _with_values(self, arguments: object) -> tuple[Any, dict[int, Tensor]] | None:
        """The arguments as real tensors, if they are all known, and the closed-over tensors behind them."""
        sources = self.reads.closed_over(arguments)
        for x in found(Traced, arguments):
            if x.node not in self._known:
                return None
            sources |= self._known[x.node][1]
        return mapped(lambda x: self._known[x.node][0], Traced, arguments), sources

    def _read(self, op: Operator, args: Sequence[object], kwargs: Keywords) -> object:
        if (known := self._with_values((args, kwargs))) is None:
            raise InputError(UNREADABLE)
        (args, kwargs), sources = known
        self.reads.read |= sources
        return op(*args, **kwargs)

    def _fold(self, op: Operator, args: Sequence[object], kwargs: Keywords, result: Any) -> None:
        written = found(Tensor, torch_internals.written_arguments(op, args, kwargs))
        is_small = isinstance(result, Traced) and result.numel() <= 1 and found(Traced, (args, kwargs))
        is_foldable = is_small and torch.Tag.nondeterministic_seeded not in op.tags
        known = self._with_values((args, kwargs)) if is_foldable else None
        for memory in (self.node(x).meta["val"].untyped_storage() for x in written):
            stale = [node for node in self._known if node.meta["val"].untyped_storage() is memory]
            for node in stale:
                del self._known[node]
        if known and all(isinstance(x, Traced) for x in written):
            (args, kwargs), sources = known
            self._known[result.node] = op(*args, **kwargs), sources


def _example_of(x: Tensor) -> Tensor:
    if isinstance(x, Traced):
        example: Tensor = x.node.meta["val"]
        return example
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise InputError(
            "jit works on plain tensors, but the function closes over a sparse, nested or quantized one"
        )
    memory = torch.empty(x.storage_offset() + Form.of(x).span, dtype=x.dtype, device="meta")
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


@functools.cache
def _is_composite(op: Operator) -> bool:
    """Autograd breaks most of these up before they get here, but not in inference mode."""
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    )


def _has_unknown_shape(op: Operator, args: Sequence[object], kwargs: Keywords) -> bool:
    if op is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in found(Tensor, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
