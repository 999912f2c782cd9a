"""Refuses a trace whose compiled form would not do what its Python does."""

from collections.abc import Iterable

from torch import fx

from functional_rl._base import torch_internals
from functional_rl._base.errors import InputError
from functional_rl._base.tracer.places import refusal
from functional_rl._base.tracer.traced import LEAK
from functional_rl._compiler import aliases
from functional_rl._scan import marks
from functional_rl._scan.regions import Loop, Steps, is_result_of_mark


def refuse_effects(graph: fx.Graph) -> None:
    """A function, and each loop body in it, may write only to what it made, and draws only from keys."""
    made: list[set[fx.Node]] = [set()]
    for node in graph.nodes:
        if node.target is marks.enter:
            made.append(set())
        elif node.target is marks.leave:
            made.pop()
        elif torch_internals.draws_numbers(node.target, node.args, node.kwargs):
            raise _impure(f"{node.target} draws from torch's generator; use frl.random", node)
        for target in map(aliases.root, torch_internals.written_nodes(node)):
            if _is_argument(target):
                raise _impure(
                    f"this one writes to an input of shape {list(aliases.example(target).shape)}", node
                )
            if target not in made[-1]:
                raise _impure("this one writes to a tensor from outside it", node)
        if node.op == "call_function":
            made[-1].add(node)


def _impure(cause: str, node: fx.Node) -> InputError:
    return refusal(f"jit needs a pure function, but {cause}", node.meta["line"])


def _is_argument(node: fx.Node) -> bool:
    return node.op == "placeholder" or (
        is_result_of_mark(node) and node.all_input_nodes[0].target is marks.enter
    )


def refuse_leaks(steps: Steps, given: Iterable[fx.Node], results: Iterable[fx.Node]) -> None:
    """What a loop's body computes may leave it only in the carry or as a y."""
    visible = set(given)

    def require(nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if aliases.root(node) not in visible:
                raise refusal(LEAK, node.meta.get("line"))

    for step in steps:
        if isinstance(step, Loop):
            require(step.operands)
            refuse_leaks(step.steps, [*visible, *step.arguments], step.returned)
            visible.update(step.results)
        else:
            require(step.all_input_nodes)
            visible.add(step)
    require(results)
