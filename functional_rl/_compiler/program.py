"""Builds the flat, compiled form of a function for one input signature."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl import _torch
from functional_rl._compiler import rewrites
from functional_rl._compiler.cpu import heap, kernels, native, tape
from functional_rl._layout import Layout, flatten
from functional_rl.errors import InputError
from functional_rl.tree import Tree

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # jit checks shapes and makes inputs contiguous before every call.
    "size_asserts": False,
    # Padding is chosen by timing, so it would make results differ between processes.
    "shape_padding": False,
    # A tape records the calls of the Python wrapper.
    "cpp_wrapper": False,
}
# Inductor leaves these to torch, so there is no need to compile a graph to learn that it is no tape.
_LEFT_TO_TORCH = {getattr(torch.ops.aten, x) for x in ("mm", "bmm", "addmm", "convolution", "sort")}


class Program(NamedTuple):
    """`run` maps contiguous tensors like `inputs` to tensors like `examples`, which fill `layout`.

    It looks only at the inputs in `reads`, and at `constants`.
    """

    run: tape.Run
    inputs: list[Tensor]
    reads: Sequence[int]
    constants: list[Tensor]
    layout: Layout
    examples: list[Tensor]
    guards: list[tuple[Callable[[], Any], Any]]


def build(fn: Callable[..., Any], args: tuple[Tree, ...], *, donate: bool, alone: bool = False) -> Program:
    """Compile `fn(*args)`. With `donate`, the first results overwrite the tensors of `args[0]`.

    `alone` is for a tape that runs on each thread: the kernels start no threads, and are not yet built.
    """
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
        compiled = compile_graph(module, [examples[i] for i in used], device, alone=alone)
    reads = [i for i in used if i < len(tensors)]
    constants = [constants[i - len(tensors)] for i in used[len(reads) :]]
    routes = found["routes"]

    def run(inputs: list[Tensor]) -> list[Tensor]:
        pool = inputs if compiled is None else [*inputs, *compiled(*[inputs[i] for i in reads], *constants)]
        return [pool[i] for i in routes]

    given, results = (
        [torch.empty((), dtype=dtype, device=device).expand(shape) for shape, dtype in described]
        for described in ([(x.shape, x.dtype) for x in tensors], found["examples"])
    )
    return Program(run, given, reads, constants, found["layout"], results, [(x, x()) for x in moved])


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


def compile_graph(
    module: fx.GraphModule, examples: list[Tensor], device: torch.device, *, alone: bool
) -> _torch.FlatFn:
    """Hand one traced graph to Inductor."""
    if device.type == "cpu":
        kernels.register()
        heap.keep_for(module)
    rewrites.speed_up(module)
    module.recompile()
    if device.type != "cpu":
        return _torch.inductor(module, examples, _INDUCTOR_OPTIONS)
    # Inductor's cache key leaves the processor out, and would serve code for another vector width.
    options, library = _INDUCTOR_OPTIONS | {"cpp.simdlen": _torch.vector_bits()}, native.Library()
    if not alone:
        compiled = _torch.inductor(module, examples, options, library.add)
        library.start()
        return compiled
    if any(getattr(node.target, "overloadpacket", None) in _LEFT_TO_TORCH for node in module.graph.nodes):
        raise tape.UnrecordableError("it has operators that are left to torch")
    return _torch.inductor(module, examples, options | {"cpp.threads": 1}, library.add)
