"""Seeded random programs, and a check that any compiler gives eager's results for them.

`python -m tests.compiler.programs FIRST COUNT [MODE ...]` checks `frl.jit` on a range of seeds. The
mode `in-turn` gives each program one of the modes.
"""

import contextlib
import functools
import itertools
import random
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import functional_rl as frl
from functional_rl import tree
from tests.compiler.program_writer import MODULUS, Writer

SHAPES = [(19, 19), (19, 19), (33, 17), (17, 33), (64, 40), (5, 67), (32, 32)]
MODES = ("plain", "donated", "carry", "vmap", "vmapped_carry", "grad")
# As a share of a result's largest element. Exact results must be equal.
TOLERANCE = 3e-5
_STEPS, _MEMBERS, _EXACT_LEAVES = 3, 2, ("a", "b", "n")


class Program(NamedTuple):
    """`step(state, x, at)` returns `(state, y)`. The results that are named in `exact` have no rounding."""

    seed: int
    source: str
    step: Callable
    shapes: dict
    exact: tuple


class Use(NamedTuple):
    """`fn(state, *inputs)` is called on each of `calls`. If it donates, it is given its last result."""

    fn: Callable
    state: dict
    calls: list
    donate: bool


def check(seed, jit, modes=MODES, device="cpu"):
    """Fail, showing the program, unless `jit(fn, donate=...)` on the device equals eager on the CPU."""
    program = draw(seed)
    for mode in modes:
        use = _use(program, mode, torch.float32)
        try:
            compiled = _results(use, jit(use.fn, donate=use.donate), device)
            _compare(compiled, _results(use, use.fn), () if mode == "grad" else program.exact, TOLERANCE)
        except Exception as error:
            failure = f"seed {seed}, mode {mode}: {type(error).__name__}: {error}"
            raise AssertionError(f"{failure}\n{program.shapes}\n{program.source}") from error


@functools.lru_cache(8)
def draw(seed):
    """The seed's first program whose results rounding moves by less than a tenth of the tolerance."""
    rng = random.Random(seed)
    while not _is_well_conditioned(program := _written(seed, rng)):
        pass
    return program


def _written(seed, rng):
    shape = rng.choice(SHAPES)
    shapes = {"a": shape, "b": shape, "c": rng.choice([shape, shape, rng.choice(SHAPES)]), "n": shape}
    generator = torch.Generator().manual_seed(seed)
    writer = Writer(rng, _state(shapes, (), generator), *_inputs(shape, (), generator), _EXACT_LEAVES)
    source, scope = writer.source(rng.randint(2, 14)), {"torch": torch}
    exec(source, scope)
    return Program(seed, source, scope["step"], shapes, _EXACT_LEAVES + ("y",) * writer.is_y_exact)


def _is_well_conditioned(program):
    for mode in MODES:
        single, double = (_use(program, mode, dtype) for dtype in (torch.float32, torch.float64))
        try:
            _compare(_results(single, single.fn), _results(double, double.fn), (), TOLERANCE / 10)
        # Eager refuses a write to what a gradient needs.
        except (AssertionError, RuntimeError):
            return False
    return True


def _state(shapes, lead, generator):
    state = {name: torch.rand(lead + shape, generator=generator) * 2 - 1 for name, shape in shapes.items()}
    return state | {"n": torch.randint(MODULUS, lead + shapes["n"], generator=generator)}


def _inputs(shape, lead, generator):
    x = torch.rand(lead + shape, generator=generator) * 2 - 1
    return x, torch.randint(MODULUS, (*lead, 4), generator=generator)


def _use(program, mode, dtype):
    def plain(state, x, at):
        state, y = program.step(state, x, at)
        return state | {"y": y}

    def donated(state, x, at):
        return program.step(state, x, at)[0]

    def carry(state, xs, ats):
        state, ys = frl.scan(lambda state, row: program.step(state, *row), state, (xs, ats))
        return state | {"y": ys}

    def last_carry(state, xs, ats):
        return frl.scan(lambda state, row: (donated(state, *row), None), state, (xs, ats))[0]

    def grad(state, x, at):
        def loss(floats):
            results = plain({name: floats.get(name, leaf) for name, leaf in state.items()}, floats["x"], at)
            return sum((y * _weights(y)).sum() for y in results.values() if y.is_floating_point())

        return torch.func.grad(loss)({name: state[name] for name in "abc"} | {"x": x})

    fn, members, steps, calls = {
        "plain": (plain, (), (), 1),
        "donated": (donated, (), (), _STEPS),
        "carry": (carry, (), (_STEPS,), 1),
        "vmap": (torch.vmap(donated), (_MEMBERS,), (), 2),
        "vmapped_carry": (torch.vmap(last_carry), (_MEMBERS,), (2,), 2),
        "grad": (grad, (), (), 1),
    }[mode]
    generator = torch.Generator().manual_seed(program.seed)
    state = _state(program.shapes, members, generator)
    inputs = [_inputs(program.shapes["a"], members + steps, generator) for _ in range(calls)]
    state, inputs = tree.map(lambda x: x.to(dtype) if x.is_floating_point() else x, (state, inputs))
    return Use(fn, state, inputs, donate=calls > 1)


def _weights(x):
    """They differ between neighbours, so that a gradient shows where each element went."""
    return (torch.arange(x.numel(), device=x.device).view(x.shape) % 13 - 5) / 8


def _results(use, fn, device="cpu"):
    def copied(tensors, device):
        return tree.map(lambda x: x.to(device, copy=True), tensors)

    state, results = copied(use.state, device), []
    for inputs in use.calls:
        given = copied(inputs, device)
        with _without_advice():
            result = fn(state, *given)
        kept, before = (given, inputs) if use.donate else ((state, given), (use.state, inputs))
        assert all(map(torch.equal, tree.leaves(copied(kept, "cpu")), tree.leaves(before))), (
            "an input changed"
        )
        results.append(copied(result, "cpu"))
        state = result
    return results


@contextlib.contextmanager
def _without_advice():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def _compare(results, expected, exact, tolerance):
    for call, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert got.keys() == wanted.keys()
        for name, x in wanted.items():
            assert got[name].shape == x.shape, f"{name} has the shape {got[name].shape}, not {x.shape}"
            assert got[name].dtype == x.dtype or x.dtype == torch.float64, f"{name} is {got[name].dtype}"
            is_exact = name in exact or not x.is_floating_point()
            allowed = 0 if is_exact else tolerance * max(1.0, float(x.abs().max()))
            errors = (got[name] - x).abs()
            wrong = int((~(errors <= allowed)).sum())
            assert not wrong, (
                f"call {call}: {wrong} of {x.numel()} in {name!r} are off, by up to {errors.max()}"
            )


def main(first, count, *modes):
    failed = set()
    for seed, mode in itertools.product(range(int(first), int(first) + int(count)), modes or MODES):
        mode = MODES[seed % len(MODES)] if mode == "in-turn" else mode
        try:
            check(seed, frl.jit, [mode])
        except AssertionError as error:
            failed.add(seed)
            print(error, flush=True)
    print(f"{len(failed)} of {count} programs failed: {sorted(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
