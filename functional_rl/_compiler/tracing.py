"""Turns a Python function into a checked list of operations and loops."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl._base.errors import InputError
from functional_rl._base.tracer import places, recording
from functional_rl._base.tracer.shapes import Form
from functional_rl._base.tracer.traced import LEAK, has_values
from functional_rl._compiler import aliases, arguments, draws, guards, pruning, purity, reads
from functional_rl._compiler.guards import surroundings
from functional_rl._scan import marks
from functional_rl._scan.layout import Layout, flatten, like
from functional_rl._scan.regions import Loop, Steps, cut


class Call(NamedTuple):
    """A function, and tensors that fill `layout` to give its `(args, kwargs)`."""

    fn: Callable[..., object]
    tensors: list[Tensor]
    layout: Layout
    device: torch.device
    donate: bool


class Trace(NamedTuple):
    """`steps` lead from the `inputs` and the closed-over `constants` to the `outputs`, which fill `layout`.

    Traces with one `fingerprint` compile to the same program. With equal `identities`, they have the
    same constants too. The outputs at the positions `differentiable` have gradients for `parameters`.
    """

    steps: Steps
    inputs: list[fx.Node]
    constants: dict[fx.Node, Tensor]
    identities: list[Hashable]
    outputs: list[fx.Node]
    layout: Layout
    fingerprint: str
    guards: list[guards.Guard]
    parameters: list[Tensor]
    differentiable: list[int]


def trace(call: Call, splits: Callable[[int], bool] | None) -> Trace:
    """Run the function once, on tensors without values. `splits` is as for `marks.Tracing`."""
    try:
        return _trace(call, splits)
    except Exception as error:
        places.name_the_line(error)
        raise


def _trace(call: Call, splits: Callable[[int], bool] | None) -> Trace:
    found: dict[str, Any] = {}

    def flat_fn(*inputs: Tensor) -> list[Tensor]:
        args, kwargs = call.layout.fill(inputs)
        tracer = recording.current()
        assert tracer
        found["reads"] = tracer.reads
        with (
            draws.refusing(call.fn, call.layout.static),
            surroundings.watching() as found["surroundings"],
            marks.marking(marks.Tracing(call.device, splits)),
            reads.Watching(tracer.reads),
        ):
            result = call.fn(*args, **kwargs)
        if call.donate:
            result = like(call.layout.fill(inputs)[0][0], result, "a donating function must return a state")
        outputs, found["layout"] = flatten(result)
        found["differentiable"] = [
            i for i, x in enumerate(outputs) if x.requires_grad and torch.is_grad_enabled()
        ]
        return outputs

    forms = [
        Form(tuple(x.shape), aliases.contiguous_strides(x.shape), x.dtype, x.device) for x in call.tensors
    ]
    graph, seen = recording.trace(flat_fn, forms), found["reads"]
    inputs = list(graph.find_nodes(op="placeholder"))
    purity.refuse_effects(graph)
    constants = _lift_constants(graph)
    pruning.bypass_loops(graph)
    pruning.merge_repeats(graph)
    pruning.make_operands_addressable(graph)
    outputs: Any = list(graph.output_node().args[0])  # type: ignore[arg-type]
    live = set(map(aliases.root, outputs))
    steps = pruning.needed(cut(graph.nodes), live)
    purity.refuse_leaks(steps, [*inputs, *constants], outputs)
    constants = {node: x for node, x in constants.items() if node in live}
    closed_over = [x for x in constants.values() if id(x) not in seen.made]
    for x in closed_over:
        if not has_values(x):
            raise InputError(LEAK)
        arguments.require_plain(x, "the function closes over")
    # A CUDA graph cannot copy from the host, so it gets its own copy of those.
    frozen = [*seen.read.values(), *(x for x in closed_over if x.device != call.device)]
    return Trace(
        steps,
        inputs,
        constants,
        [
            guards.bits(x) if id(x) in seen.made or x.device != call.device else x.data_ptr()
            for x in constants.values()
        ],
        outputs,
        found["layout"],
        _fingerprint(steps, [*inputs, *constants], outputs),
        [
            *(guard for x in closed_over for guard in guards.on_memory(x)),
            *map(guards.on_values, frozen),
            *found["surroundings"],
        ],
        [x for x in closed_over if x.requires_grad],
        found["differentiable"],
    )


def _lift_constants(graph: fx.Graph) -> dict[fx.Node, Tensor]:
    """Turn the tensors that the function closed over into further inputs, which are read at every call."""
    constants: dict[fx.Node, Tensor] = {}
    for node in list(graph.find_nodes(op="get_attr")):
        with graph.inserting_before(None):
            constant = graph.placeholder(f"constant_{len(constants)}")
        constant.meta.update(node.meta)
        constants[constant] = node.meta["tensor"]
        node.replace_all_uses_with(constant)
        graph.erase_node(node)
    return constants


def _fingerprint(steps: Steps, given: list[fx.Node], outputs: list[fx.Node]) -> str:
    numbers: dict[fx.Node, str] = {}
    digest = hashlib.sha256()

    def define(node: fx.Node, *facts: object) -> None:
        numbers[node] = f"%{len(numbers)}"
        digest.update(repr((numbers[node], facts)).encode())

    def name(node: fx.Node) -> str:
        for new in aliases.lineage(node, numbers):
            define(new, str(new.target), fx.map_arg((new.args, new.kwargs), name))
        return numbers[node]

    def add(steps: Steps, given: list[fx.Node], results: list[fx.Node]) -> None:
        for node, x in zip(given, map(aliases.example, given), strict=True):
            define(node, x.shape, x.stride(), x.storage_offset(), x.dtype)
        for step in steps:
            if isinstance(step, Loop):
                operands = list(map(name, step.operands))
                add(step.steps, step.arguments, step.returned)
                digest.update(repr((operands, len(step.carries), step.length, step.by_member)).encode())
                for node in step.results:
                    define(node)
            else:
                name(step)
        digest.update(repr(list(map(name, results))).encode())

    add(steps, given, outputs)
    return digest.hexdigest()
