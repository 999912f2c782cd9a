"""Chooses how a function or a `Cycle` runs: as a tape for each member, as one tape, or from Python."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functional_rl import tree
from functional_rl._compiler import program
from functional_rl._compiler.cpu import tape
from functional_rl._compiler.program import Program
from functional_rl._layout import flatten
from functional_rl.errors import InputError
from functional_rl.transforms.population import keeps_members_apart
from functional_rl.tree import Tree
from functional_rl.types import Cycle


def build(fn: Callable[..., Any], args: tuple[Tree, ...], *, donate: bool) -> Program:
    """Compile `fn(*args)`. With `donate`, the program writes the result into `args[0]`."""
    if isinstance(fn, Cycle):
        return _build_cycle(fn, *args, donate=donate)
    return _taped(program.build(_keeping_state(fn) if donate else fn, args, donate=donate))


def _build_cycle(cycle: Cycle, state: Tree, batch: Tree, *, donate: bool) -> Program:
    def prepare_stacked(state: Tree, batch: Tree) -> Tree:
        new, minibatches = cycle.prepare(state, batch)
        return _like(state, new), minibatches

    prepare = _taped(program.build(prepare_stacked, (state, batch), donate=donate))
    minibatches = prepare.layout.fill(prepare.examples)[1]
    loop = _loop_by_member(cycle, state, minibatches, donate)
    if loop is None:
        update, finish = (
            _build_part(x, cycle, state, minibatches, donate) for x in (cycle.update, cycle.finish)
        )
        loop = _taped(_loop(update, finish, cycle, minibatches))
        if not isinstance(loop.run, tape.Tape):
            loop = _loop(_taped(update), _taped(finish), cycle, minibatches)
    run_loop = loop.run
    return loop._replace(
        run=lambda tensors: run_loop(prepare.run(tensors)),
        inputs=prepare.inputs,
        reads=range(len(prepare.inputs)),
        guards=prepare.guards + loop.guards,
    )


def _build_part(
    fn: Callable[..., Any], cycle: Cycle, state: Tree, minibatches: Tree, donate: bool, alone: bool = False
) -> Program:
    stacked = tree.map(lambda x: x.movedim(cycle.axis, 0), minibatches)
    tree.leading_size(stacked, "the minibatches")
    return program.build(_keeping_state(fn), (state, tree.take(stacked, 0)), donate=donate, alone=alone)


def _loop(update: Program, finish: Program, cycle: Cycle, minibatches: Tree) -> Program:
    """From the state and the stacked minibatches, through every update and the finish."""
    size, stacks = len(update.examples), flatten(minibatches)[0]

    def run(tensors: list[Tensor]) -> list[Tensor]:
        current, columns = tensors[:size], [x.unbind(cycle.axis) for x in tensors[size:]]
        for index in range(len(columns[0])):
            minibatch = [column[index].contiguous() for column in columns]
            current = update.run(current + minibatch)
        return finish.run(current + minibatch)

    return finish._replace(
        run=run,
        inputs=update.examples + stacks,
        constants=update.constants + finish.constants,
        guards=update.guards + finish.guards,
    )


def _loop_by_member(cycle: Cycle, state: Tree, minibatches: Tree, donate: bool) -> Program | None:
    """Compile a population's loop for one member, if a tape can then give each thread whole members."""
    tensors, layout = flatten((state, minibatches))
    sizes = {x.shape[:1] for x in tensors}
    if (
        not (keeps_members_apart(cycle.update) and keeps_members_apart(cycle.finish))
        or not all(x.is_cpu and x.ndim for x in tensors)
        or cycle.axis < 1
        or len(sizes) != 1
        or not _fills_threads(members := sizes.pop()[0])
    ):
        return None
    one_state, one_stack = layout.fill([x[:1] for x in tensors])
    try:
        parts = []
        for fn in (cycle.update, cycle.finish):
            parts.append(_build_part(fn, cycle, one_state, one_stack, donate, alone=True))
            # The compiler works on this part while Python traces the next.
            _record(parts[-1]).start_building()
    except tape.UnrecordableError:
        return None
    try:
        return _for_each(members, _loop(parts[0], parts[1], cycle, one_stack))
    except tape.UnrecordableError:
        return _loop(_for_each(members, parts[0]), _for_each(members, parts[1]), cycle, minibatches)


def _for_each(members: int, one: Program) -> Program:
    inputs, examples = ([x.expand(members, *x.shape[1:]) for x in xs] for xs in (one.inputs, one.examples))
    return one._replace(run=tape.Tape(_record(one), members), inputs=inputs, examples=examples)


def _fills_threads(members: int) -> bool:
    """Otherwise it is better to split each operation between the threads."""
    threads = torch.get_num_threads()
    return 2 * members > threads * math.ceil(members / threads)


def _record(built: Program) -> tape.Recording:
    blanks = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in built.inputs]
    return tape.Recording(built.run, blanks, built.constants)


def _taped(built: Program) -> Program:
    """The same program as a tape, if it can be one."""
    if all(x.is_cpu for x in built.inputs + built.examples):
        with contextlib.suppress(tape.UnrecordableError):
            if (recording := _record(built)).calls:
                return built._replace(run=tape.Tape(recording))
    return built


def _keeping_state(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _like(args[0], fn(*args))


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
