"""Builds the flat, compiled form of a function or a `Cycle` for one input signature."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl import _torch, tree
from functional_rl.errors import InputError
from functional_rl.transforms import heap, kernels, rewrites
from functional_rl.transforms.layout import Layout, flatten
from functional_rl.tree import Tree
from functional_rl.types import Cycle

_INDUCTOR_OPTIONS = {
    # jit checks shapes and makes inputs contiguous before every call.
    "size_asserts": False,
    # Padding is chosen by timing, so it would make results differ between processes.
    "shape_padding": False,
}


class Program(NamedTuple):
    """`run` maps contiguous tensors to the result's tensors, and looks only at those in `reads`."""

    run: Callable[[list[Tensor]], list[Tensor]]
    reads: Sequence[int]
    layout: Layout
    examples: list[Tensor]
    guards: list[tuple[Callable[[], Any], Any]]


def build(fn: Callable[..., Any], args: tuple[Tree, ...], *, donate: bool) -> Program:
    """Compile `fn(*args)`. With `donate`, the program writes the result into `args[0]`."""
    if isinstance(fn, Cycle):
        return _build_cycle(fn, *args, donate=donate)
    return _build_function((lambda *a: _like(a[0], fn(*a))) if donate else fn, args, donate=donate)


def _build_cycle(cycle: Cycle, state: Tree, batch: Tree, *, donate: bool) -> Program:
    def prepare_stacked(state: Tree, batch: Tree) -> Tree:
        new, minibatches = cycle.prepare(state, batch)
        return _like(state, new), minibatches

    prepare = _build_function(prepare_stacked, (state, batch), donate=donate)
    stacked = tree.map(lambda x: x.movedim(cycle.axis, 0), prepare.layout.fill(prepare.examples)[1])
    count = tree.leading_size(stacked, "the minibatches")
    args = (state, tree.take(stacked, 0))
    update = _build_function(lambda s, b: _like(s, cycle.update(s, b)), args, donate=donate)
    finish = _build_function(lambda s, b: _like(s, cycle.finish(s, b)), args, donate=donate)
    size = len(update.examples)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        prepared = prepare.run(tensors)
        current, columns = prepared[:size], [x.unbind(cycle.axis) for x in prepared[size:]]
        for index in range(count):
            minibatch = [column[index].contiguous() for column in columns]
            current = update.run(current + minibatch)
        return finish.run(current + minibatch)

    reads = range(len(flatten((state, batch))[0]))
    return Program(run, reads, finish.layout, finish.examples, prepare.guards + update.guards + finish.guards)


def _like(state: Tree, result: Tree) -> Tree:
    """Return `result` in the dict order of `state`, whose structure, shapes and dtypes it must have."""

    def describe(value: Tree) -> dict[str, Any]:
        return {
            name: (x.dtype, list(x.shape)) if isinstance(x, Tensor) else x
            for name, x in tree.named_leaves(value).items()
        }

    before, after = describe(state), describe(result)
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            raise InputError(
                "a donating function or a Cycle must return a state like the one it was given, "
                f"but {name!r} went from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
            )
    return tree.map(lambda _, new: new, state, result)


def _build_function(fn: Callable[..., Any], args: tuple[Tree, ...], *, donate: bool) -> Program:
    tensors, layout = flatten(args)
    donated = len(flatten(args[0])[0]) if donate else 0
    found: dict[str, Any] = {}

    def flat_fn(*inputs: Tensor) -> list[Tensor]:
        writes = [_torch.write_count(x) for x in inputs]
        outputs, found["layout"] = flatten(fn(*layout.fill(inputs)))
        for position, x in enumerate(inputs):
            if _torch.write_count(x) != writes[position]:
                raise InputError(
                    f"jit needs a pure function, but this one writes to an input of shape {list(x.shape)}"
                )
        found["examples"] = [(x.shape, x.dtype) for x in outputs]
        found["routes"], computed = _route(list(inputs), outputs, donated)
        return computed

    module = _torch.trace(flat_fn, tensors)
    device = device_of(tensors)
    _refuse_outside_writes(module)
    closed_over = rewrites.lift_constants(module)
    # A CUDA graph cannot copy from the host, so those move now and are watched for later writes.
    constants = [x.to(device) for x in closed_over]
    moved = [functools.partial(_torch.write_count, x) for x in closed_over if x.device != device]
    _refuse_generators(module)
    used = rewrites.drop_unused(module)
    rewrites.merge_repeats(module)
    compiled = None
    if any(node.op == "call_function" for node in module.graph.nodes):
        examples = [*(torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors), *constants]
        compiled = compile_graph(module, [examples[i] for i in used], device)
    reads = [i for i in used if i < len(tensors)]
    constants = [constants[i - len(tensors)] for i in used[len(reads) :]]
    routes = found["routes"]

    def run(inputs: list[Tensor]) -> list[Tensor]:
        pool = inputs if compiled is None else [*inputs, *compiled(*[inputs[i] for i in reads], *constants)]
        return [pool[i] for i in routes]

    blanks = [torch.empty((), dtype=dtype, device=device).expand(shape) for shape, dtype in found["examples"]]
    return Program(run, reads, found["layout"], blanks, [(read, read()) for read in moved])


def _route(inputs: list[Tensor], outputs: list[Tensor], donated: int) -> tuple[list[int], list[Tensor]]:
    """Say where each output is found in `inputs + computed`; unchanged inputs skip the graph."""
    position = {id(x): i for i, x in enumerate(inputs)}
    computed: list[Tensor] = []
    routes, overwrites = [], []
    for slot, output in enumerate(outputs):
        source = position.get(id(output))
        if source is not None and (source == slot if slot < donated else source >= donated):
            routes.append(source)
            continue
        fresh = output.clone(memory_format=torch.contiguous_format)
        if slot < donated:
            overwrites.append((inputs[slot], fresh))
            routes.append(slot)
        else:
            routes.append(len(inputs) + len(computed))
            computed.append(fresh)
    for buffer, value in overwrites:
        buffer.copy_(value)
    return routes, computed


def _refuse_outside_writes(module: fx.GraphModule) -> None:
    outside = set(module.graph.find_nodes(op="get_attr"))
    for node in module.graph.nodes:
        if outside.intersection(_torch.written_nodes(node)):
            raise InputError("jit needs a pure function, but this one writes to a tensor from outside it")
        is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if is_view and node.args[0] in outside:
            outside.add(node)


def _refuse_generators(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if _torch.draws_numbers(node.target, node.args, node.kwargs):
            raise InputError(
                f"jit needs a pure function, but {node.target} draws from torch's generator; use frl.random"
            )


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The one device that all of the tensors are on."""
    devices = {x.device for x in tensors} or {torch.device("cpu")}
    if len(devices) > 1:
        raise InputError(f"jit needs all arguments on one device, got {sorted(map(str, devices))}")
    return devices.pop()


def get_ready(device: torch.device) -> None:
    """Start what compiling needs and tracing does not."""
    if device.type == "cpu":
        _torch.require_cpp_compiler()
        kernels.warm_up()


def compile_graph(module: fx.GraphModule, examples: list[Tensor], device: torch.device) -> _torch.FlatFn:
    """Hand one traced graph to Inductor."""
    if device.type == "cpu":
        kernels.register()
        heap.keep_for(module)
    rewrites.speed_up(module)
    module.recompile()
    return _torch.inductor(module, examples, _INDUCTOR_OPTIONS)
