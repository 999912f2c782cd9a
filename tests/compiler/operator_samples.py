"""Compares `jit` with eager on the samples of torch's own operator database.

    python -m tests.compiler.operator_samples [NAME ...]

runs every operator that the back end computes itself, and prints the counts.
"""

import collections
import contextlib
import functools
import itertools
import random
import re
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

import functional_rl as frl
from functional_rl._base.torch_internals import TorchDispatchMode
from functional_rl._compiler.cpu.operators import DECOMPOSITIONS, PRIMITIVES

DTYPES = [
    torch.float,
    torch.long,
    torch.bool,
    torch.double,
    torch.uint8,
    torch.int,
    torch.bfloat16,
    torch.half,
]
# Half precision may be rounded at other steps than in torch.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9, torch.bfloat16: 4e-2, torch.float16: 6e-3}
# Their results are not defined, or are not a function of the numbers that they are given.
UNDEFINED = (
    "empty",
    "new_empty",
    "as_strided",
    "resize",
    "_batch_norm_with_update",
    "jiterator",
    "sparse",
    "to_sparse",
)
OURS = {name.partition(".")[0] for name in (*PRIMITIVES, *DECOMPOSITIONS)}
# Torch keeps a running mean for these, which an infinity turns into NaN or not, by its place in the row.
_RUNNING_MEANS = {"var_mean", "std_mean", "native_layer_norm", "native_group_norm", "native_batch_norm"}
_LARGEST = 20_000


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {x.full_name: x for x in op_db if not x.name.startswith(UNDEFINED)}


class _Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.draws = set(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op._opname.removesuffix("_") if not op._opname.endswith("__") else op._opname)
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **kwargs or {})


class Case:
    """One call of an operator, as a function of its tensors."""

    def __init__(self, info, sample, kind):
        self.info, self.kind = info, kind
        # The order of equal numbers is otherwise not defined.
        kwargs = sample.kwargs | (
            {"stable": True} if info.name in ("sort", "argsort") and not sample.args else {}
        )
        self.leaves, self.spec = pytree.tree_flatten((sample.input, sample.args, kwargs))
        self.tensors = [x.detach() for x in self.leaves if isinstance(x, torch.Tensor)]
        if kind == "special":
            # Where an infinite weight meets padding or a mean, torch's own kernels disagree with each other.
            count = 1 if re.search("conv|_norm", info.name) else len(self.tensors)
            self.tensors[:count] = map(_with_special_numbers, self.tensors[:count])

    def __call__(self, tensors):
        if self.kind != "gradient":
            return self.plainly(tensors)

        def total(reals):
            given = iter(reals)
            results = self.plainly([next(given) if x.is_floating_point() else x for x in tensors])
            return sum((x * _weights(x)).sum() for x in results if x.is_floating_point())

        return torch.func.grad(total)([x for x in tensors if x.is_floating_point()])

    def plainly(self, tensors):
        # Copies, since some operators write to their arguments.
        given = (x.clone() for x in tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        op = self.info.inplace_variant if self.kind == "in place" else self.info.op
        return [x for x in pytree.tree_leaves(op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]

    def __repr__(self):
        brief = [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return f"{self.info.full_name} ({self.kind}) of {pytree.tree_unflatten(brief, self.spec)}"


def _weights(x):
    return (torch.arange(x.numel()) % 5 - 1.5).view(x.shape)


def _with_special_numbers(x):
    if not x.is_floating_point() or x.layout != torch.strided:
        return x
    flat = x.flatten().clone()
    for start, number in enumerate([torch.nan, torch.inf, 0.0, -torch.inf]):
        flat[3 * start + (x.numel() > 1) :: 17] = number
    return flat.view(x.shape)


def cases(name, dtype, most):
    """Up to `most` samples of each kind that eager accepts, with its results. They use operators of ours."""
    info = operators()[name]
    if not info.supports_dtype(dtype, "cpu"):
        return
    kinds = ["plain", *["special"] * dtype.is_floating_point, *["in place"] * bool(info.inplace_variant)]
    kinds += ["gradient"] * (info.supports_autograd and dtype == torch.float32)
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 400))
    for kind in kinds:
        for sample in random.Random(f"{name} {dtype} {kind}").sample(samples, min(most, len(samples))):
            case = Case(info, sample, kind)
            if any(x.layout != torch.strided or x.numel() > _LARGEST for x in case.tensors):
                continue
            try:
                with _Names() as seen:
                    case.expected = case([x.contiguous() for x in case.tensors])
            except Exception:
                continue
            case.names = seen.names & OURS
            if case.names and not seen.draws:
                yield case


def compare(batch):
    """Yield each case with None if it agrees, or else with its refusal or failure."""
    try:
        found = frl.jit(lambda each: [case(x) for case, x in zip(tuple(batch), each, strict=True)])(
            [case.tensors for case in batch]
        )
    except Exception as error:
        if len(batch) == 1:
            yield batch[0], error
            return
        for part in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from compare(part)
        return
    for case, results in zip(batch, found, strict=True):
        difference = _difference(case, results, case.expected)
        if difference and case.kind == "gradient":
            # The rounding may be eager's.
            precise = case([x.double() if x.is_floating_point() else x for x in case.tensors])
            difference = _difference(case, results, [x.float() for x in precise])
        yield case, difference


def is_refusal(failure):
    """For what jit never does: reading values in Python, resizing in place, and sparse tensors."""
    return isinstance(failure, frl.InputError) and bool(re.search("cannot read|resizes|sparse", str(failure)))


def _difference(case, results, wanted):
    given = max((TOLERANCES.get(x.dtype, 0) for x in case.tensors), default=0)
    for x, expected in zip(results, wanted, strict=True):
        if case.kind == "special" and case.info.name.strip("_").removesuffix("_legit") in _RUNNING_MEANS:
            x, expected = (y.masked_fill(y.isinf(), torch.nan) for y in (x, expected))
        tolerance = max(given, TOLERANCES.get(x.dtype, 1e-4)) * (x.is_floating_point() or x.is_complex())
        scale = expected.abs().nan_to_num(0, 0, 0).max().item() if tolerance and x.numel() else 0
        try:
            torch.testing.assert_close(
                x, expected, rtol=tolerance, atol=tolerance * min(max(scale, 1), 10), equal_nan=True
            )
        except AssertionError as error:
            return error
    return None


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        yield


def main(*names):
    counts, used = collections.Counter(), set()
    for name in names or operators():
        with quietly():
            own = [case for dtype in DTYPES for case in cases(name, dtype, 12 if dtype == DTYPES[0] else 3)]
            failures = []
            for start in range(0, len(own), 64):
                for case, failure in compare(own[start : start + 64]):
                    is_refused = is_refusal(failure)
                    counts["refused" if is_refused else "wrong" if failure else "agree"] += 1
                    failures += [(case, failure)] * bool(failure and not is_refused)
                    if not failure:
                        used |= case.names
                        counts[case.kind] += 1
                        counts["empty"] += any(not x.numel() for x in case.tensors)
                        counts["integer or bool"] += any(not x.is_floating_point() for x in case.tensors[:1])
        counts["operators"] += bool(own)
        for case, failure in failures[:2]:
            print(
                f"{len(failures)} x {case}: {type(failure).__name__} {' '.join(str(failure).split())[:230]}",
                flush=True,
            )
    print(dict(counts), "\nnot reached:", *sorted(OURS - used))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
