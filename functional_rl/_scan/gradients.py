"""The gradient of a traced loop, as a second loop that runs backwards.

Only the carry of each step is kept, and the backward loop computes the rest of that step again. It
replays the body's graph for that: by then the body's Python could see other values, such as a module
whose weights have been swapped back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from functional_rl._base import holding, printing
from functional_rl._base import torch_transforms as transforms
from functional_rl._base.errors import InputError
from functional_rl._base.tracer.traced import has_values
from functional_rl._scan import marks
from functional_rl._scan.regions import Loop, cut
from functional_rl.tree import Tree

Values = dict[fx.Node | None, Tree]


class UnseenUseError(Exception):
    """The body gave a tensor from outside it to an `autograd.Function`, where no stand-in can replace it."""


def scan(
    step: marks.Step, carry: list[Tensor], xs: list[Tensor], length: int
) -> tuple[list[Tensor], list[Tensor]]:
    """As `marks.scan`, with first derivatives for the carry, `xs` and all that `step` closes over."""
    body = _Body(step, carry, xs, length)
    moving = [carry[i] for i in body.moving]
    # An enclosing body gets to swap what this one closes over.
    fixed = [x.to(x.dtype).contiguous() for x in body.fixed]
    results = _Forwards.apply(body, *moving, *xs, *fixed)  # type: ignore[no-untyped-call, unused-ignore]
    lasts = dict(zip(body.moving, results, strict=False))
    return [lasts.get(i, x) for i, x in enumerate(carry)], list(results[len(moving) : len(body.outputs)])


class _Body:
    """A step, traced on stand-ins that are plain tensors.

    `inputs` stand for the carry that moves, the rows and the `fixed` tensors, in that order. `outputs`
    are the carry that moves and the ys. Both keep their autograd graph, for `gradients`.
    """

    def __init__(self, step: marks.Step, carry: list[Tensor], xs: list[Tensor], length: int) -> None:
        self.length, self.rows = length, len(xs)
        described = [(x.shape, x.dtype, x.device, x.is_floating_point() or x.is_complex()) for x in carry]
        described += [(x.shape[1:], x.dtype, x.device, transforms.needs_gradient(x)) for x in xs]

        def trace(subtrace: transforms.Subtrace) -> None:
            given = [_blank(*x) for x in described]
            captured: dict[int, tuple[Tensor, Tensor]] = {}

            def swap(x: Tensor) -> Tensor:
                # Python may read the values of a real tensor, which every step shares.
                return x if has_values(x) and not x.requires_grad else stand_in(x)

            def stand_in(x: Tensor) -> Tensor:
                """A real tensor that enters a vmap needs one too, or it would look like an outer vmap's."""
                if subtrace.node(x) is not None:
                    return x
                if transforms.in_custom_function() and transforms.needs_gradient(x):
                    raise UnseenUseError
                if id(x) not in captured:
                    captured[id(x)] = x, _blank(x.shape, x.dtype, x.device, transforms.needs_gradient(x))
                    self._nodes[id(captured[id(x)][1])] = subtrace.node(captured[id(x)][1])
                return captured[id(x)][1]

            self._nodes = {id(x): subtrace.node(x) for x in given}
            with transforms.swapping_tensors(swap, stand_in):
                new, ys = step(given[: len(carry)], given[len(carry) :])
                self.moving = [i for i, x in enumerate(new) if x is not given[i]]
                self.outputs = [x.clone() for x in (*(new[i] for i in self.moving), *ys)]
                self.differentiable = [x.requires_grad for x in self.outputs]
            still = [(x, given[i]) for i, x in enumerate(carry) if i not in self.moving]
            pairs = [*still, *captured.values()]
            self.fixed = [x for x, _ in pairs]
            self.inputs = [given[i] for i in self.moving] + given[len(carry) :] + [x for _, x in pairs]

        with holding.for_a_subtrace():
            self._trace = transforms.Subtrace(trace)
        unseen = (node.meta["tensor"] for node in self._trace.graph.find_nodes(op="get_attr"))
        if not all(has_values(x) and not x.requires_grad for x in unseen):
            raise UnseenUseError
        self._steps = cut(self._trace.graph.nodes)

    def split(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """One value for each of `inputs`, as the carry, the rows and the fixed ones."""
        rows, fixed = len(self.moving), len(self.moving) + self.rows
        return list(tensors[:rows]), list(tensors[rows:fixed]), list(tensors[fixed:])

    def run(self, inputs: list[Tensor]) -> tuple[list[Tensor], Values]:
        """The outputs for these inputs, and the values of all nodes."""
        values: Values = {self._nodes[id(blank)]: x for blank, x in zip(self.inputs, inputs, strict=True)}
        _replay(self._steps, values)
        return [values[self._trace.node(x)] for x in self.outputs], values

    def gradients(self, wanted: list[int]) -> "_Gradients":
        """The backward pass from those outputs, and from each carry that it reaches in the step before."""
        while True:
            found = _Gradients(self, self._trace, [i for i in wanted if self.differentiable[i]])
            if not (more := [i for i in found.reached if i < len(self.moving) and i not in wanted]):
                return found
            wanted = sorted(wanted + more)


class _Gradients:
    """The backward pass of one step, from the outputs `sources` to the inputs that they have `reached`.

    Other outputs stay out: a zero gradient would turn an infinite slope of theirs into NaN.
    """

    def __init__(self, body: _Body, forwards: transforms.Subtrace, sources: list[int]) -> None:
        self.sources, self._forwards = sources, forwards

        def trace(subtrace: transforms.Subtrace) -> None:
            outputs = [body.outputs[i] for i in sources]
            seeds = [_blank(x.shape, x.dtype, x.device, False) for x in outputs]
            self._seeds = list(map(subtrace.node, seeds))
            inputs = {i: x for i, x in enumerate(body.inputs) if x.requires_grad and outputs}
            found: Any = inputs and torch.autograd.grad(
                outputs, list(inputs.values()), seeds, retain_graph=True, allow_unused=True
            )
            self.reached = {i: subtrace.node(x) for i, x in zip(inputs, found, strict=True) if x is not None}

        self._graph = transforms.Subtrace(trace).graph

    def run(self, seeds: list[Tensor], forward_values: Values) -> dict[int, Tensor]:
        values: Values = dict(zip(self._seeds, seeds, strict=True))
        for node in self._graph.find_nodes(op="get_attr"):
            if (saved := self._forwards.node(node.meta["tensor"])) is not None:
                values[node] = forward_values[saved]
        _replay(cut(self._graph.nodes), values)
        return {i: values[node] for i, node in self.reached.items()}


def _blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device, gradient: bool) -> Tensor:
    with transforms.outside_transforms(), torch.enable_grad():
        # No leaf, so that a write to it gets jit's refusal and not autograd's.
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=gradient).clone()


def _replay(steps: list[fx.Node | Loop], values: Values) -> None:
    """Add the values of the steps that lack one."""
    for step in steps:
        if isinstance(step, Loop):
            _replay_loop(step, values)
        elif step.op == "get_attr":
            values.setdefault(step, step.meta["tensor"])
        elif step.target is printing.OPERATOR:
            printing.emit(*fx.map_arg(step.args, values.__getitem__))  # type: ignore[arg-type]
        elif step not in values:
            args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]


def _replay_loop(loop: Loop, values: Values) -> None:
    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [x.inner for x in loop.carries] + [x.row for x in loop.xs]
        values.update(zip(inputs, carry + rows, strict=True))
        _replay(loop.steps, values)
        return [values[x.next] for x in loop.carries], [values[y.row] for y in loop.ys]

    if loop.length:
        firsts, stacks = [values[x.first] for x in loop.carries], [values[x.stack] for x in loop.xs]
        lasts, ys = marks.scan(step, firsts, stacks, loop.length)
        outputs = [x.last for x in loop.carries] + [y.stack for y in loop.ys]
        values.update(zip(outputs, lasts + ys, strict=True))


class _Forwards(torch.autograd.Function):
    """Gives the last carry, the ys, and the carry that each step started from."""

    generate_vmap_rule = True

    @staticmethod
    def forward(body: _Body, *tensors: Tensor) -> tuple[Tensor, ...]:
        firsts, xs, fixed = body.split(tensors)

        def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            outputs = body.run(carry + rows + fixed)[0]
            return outputs[: len(carry)], outputs[len(carry) :] + carry

        lasts, ys = marks.scan(step, firsts, xs, body.length)
        return *lasts, *ys

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.body = body = inputs[0]
        starts = output[len(body.outputs) :]
        constant = [x for x, varies in zip(output, body.differentiable, strict=False) if not varies]
        ctx.mark_non_differentiable(*constant, *starts)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*starts, *inputs[1 + len(body.moving) :])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        body = ctx.body
        gradients = body.gradients([i for i in range(len(body.outputs)) if seeds[i] is not None])
        given = [seeds[i] for i in gradients.sources]
        run: Callable[..., tuple[Tensor, ...]] = _Backwards.apply
        found = run(body, gradients, *ctx.saved_tensors, *given) if gradients.reached else ()
        by_input = dict(zip(gradients.reached, found, strict=True))
        return None, *map(by_input.get, range(len(body.inputs)))


class _Roles(NamedTuple):
    """What the backward loop does with each input's gradient, as positions in the body's `inputs`."""

    carried: list[int]  # Of the carry: handed to the step before.
    stacked: list[int]  # Of the rows: one for each step.
    summed: list[int]  # Of the fixed tensors: added up over the steps.
    first_fixed: int

    @classmethod
    def of(cls, body: _Body, gradients: _Gradients) -> "_Roles":
        first_row, first_fixed = len(body.moving), len(body.moving) + body.rows
        carried = [i for i in range(first_row) if i in gradients.sources or i in gradients.reached]
        stacked = [i for i in gradients.reached if first_row <= i < first_fixed]
        return cls(carried, stacked, [i for i in gradients.reached if i >= first_fixed], first_fixed)


class _Backwards(torch.autograd.Function):
    """Gives the gradients of the inputs that are reached."""

    generate_vmap_rule = True

    @staticmethod
    def forward(body: _Body, gradients: _Gradients, *tensors: Tensor) -> tuple[Tensor, ...]:
        starts, xs, fixed = body.split(tensors[: len(body.inputs)])
        seeds = dict(zip(gradients.sources, tensors[len(body.inputs) :], strict=True))
        roles = _Roles.of(body, gradients)

        def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            later, totals = dict(zip(roles.carried, carry, strict=False)), carry[len(roles.carried) :]
            own = [later[i] for i in seeds if i in later] + rows[roles.first_fixed :]
            with printing.left_out():
                forward_values = body.run(rows[: roles.first_fixed] + fixed)[1]
            found = gradients.run(own, forward_values)
            earlier = [found[i] if i in found else torch.zeros_like(later[i]) for i in roles.carried]
            totals = [total + found[i] for i, total in zip(roles.summed, totals, strict=True)]
            return earlier + totals, [found[i] for i in roles.stacked]

        firsts = [torch.zeros_like(starts[i][0]) if seeds.get(i) is None else seeds[i] for i in roles.carried]
        firsts += [torch.zeros_like(fixed[i - roles.first_fixed]) for i in roles.summed]
        rows = [*starts, *xs, *(seed for i, seed in seeds.items() if i >= len(starts))]
        lasts, ys = marks.scan(step, firsts, [x.flip(0) for x in rows], body.length)
        found = dict(
            zip(roles.carried + roles.summed + roles.stacked, lasts + [y.flip(0) for y in ys], strict=True)
        )
        return tuple(found[i] for i in gradients.reached)

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """Nothing is kept, since there is no backward pass."""

    @staticmethod
    def backward(ctx: object, *seeds: Tensor) -> None:
        raise InputError(
            "under jit, the second derivative of a scan needs one torch.func.grad directly inside another"
        )
