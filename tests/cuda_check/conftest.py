"""Runs a function as `jit` would compile it for a GPU, and compares that with the CPU's eager result."""

import dataclasses
import functools
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from functional_rl import tree
from functional_rl._compiler import calls, program, resident, steps, tracing
from functional_rl._compiler import gpu as back_end
from functional_rl._scan.layout import flatten
from functional_rl.data import Replay
from functional_rl.testing.leaves import copied
from functional_rl.transforms.in_place import overwrite
from tests.cuda_check import interpreter, pretend_gpu

COMPILE_GRAPH = program.compile_graph


@pytest.fixture(scope="session")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), interpreter.start) as pool:
        yield pool


@dataclasses.dataclass
class Gpu:
    """The `code` of every graph that was compiled, and the functions whose results were `compared`.

    `stored` counts the elements that the kernels have written.
    """

    worker: ProcessPoolExecutor
    code: list = dataclasses.field(default_factory=list)
    compared: list = dataclasses.field(default_factory=list)
    stored: int = 0

    def compile_graph(self, graph, inputs, device, single_member):
        code = pretend_gpu.code_written_by(
            lambda: COMPILE_GRAPH(graph, inputs, device, single_member=single_member)
        )
        self.code.append(code)
        launches = pickle.dumps(pretend_gpu.build_kernels(code))

        def run(*tensors):
            answer = self.worker.submit(interpreter.run, code, launches, pickle.dumps(tensors))
            results, after, stored = pickle.loads(answer.result())
            self.stored += stored
            for x, changed in zip(tensors, after, strict=True):
                x.copy_(changed)
            return results

        return run

    def jit(self, fn, donate=False):
        """As `frl.jit` for one signature. It is traced on the CPU: torch needs a GPU to trace on one."""
        built = []

        def call(*args, **kwargs):
            tensors, layout = flatten((args, kwargs))
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            if not built:
                trace = tracing.trace(tracing.Call(fn, tensors, layout, torch.device("cpu"), donate), None)
                constants = [x.detach() for x in trace.constants.values()]
                built.extend(
                    [trace, constants, program.build(trace, constants, pretend_gpu.DEVICE, donate=donate)]
                )
            trace, constants, compiled = built
            return trace.layout.fill(compiled.run(tensors + constants))

        return call

    def assert_equals_the_cpu(self, fn, *args, compiled=None):
        """Whole numbers, such as keys and rows, must be exact."""
        result, expected = (compiled or self.jit(fn))(*args), fn(*copied(args))
        for name, wanted in tree.named_leaves([expected]).items():
            got, tolerance = tree.named_leaves([result])[name], 1e-4 * wanted.is_floating_point()
            message = functools.partial("{} of {}: {}".format, name, fn)
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, msg=message)
        self.compared.append(fn)
        return expected


@pytest.fixture
def gpu(worker, monkeypatch):
    gpu = Gpu(worker)
    monkeypatch.setattr(program, "compile_graph", gpu.compile_graph)
    monkeypatch.setattr(back_end, "identity", lambda device: pretend_gpu.H100.name)
    monkeypatch.setattr(steps.Place, "allocate", lambda place: torch.empty(place.shape, dtype=place.dtype))
    return gpu


@pytest.fixture
def gpu_beside_every_jit(gpu, monkeypatch):
    """The first and third call of each signature or routine are compared. The third is past a rehearsal."""
    seen = {}

    def call(jitted, args, kwargs, check):
        key = jitted, repr([x.shape for x in flatten(args)[0]])
        compiled, count = seen.get(key) or (gpu.jit(jitted.fn, jitted._donate), 0)
        seen[key] = compiled, count + 1
        return (
            gpu.assert_equals_the_cpu(jitted.fn, *args, compiled=compiled)
            if count in (0, 2)
            else jitted.fn(*args)
        )

    class InPlaceFunction:
        def __init__(self, fn, buffers, *_):
            self.fn, self.buffers, self.count = fn, buffers, 0
            self.compiled = gpu.jit(fn, donate=True)

        def refresh(self):
            return False

        def play(self):
            self.count += 1
            compare = functools.partial(gpu.assert_equals_the_cpu, self.fn, compiled=self.compiled)
            overwrite(self.buffers, (compare if self.count in (1, 3) else self.fn)(self.buffers))

    monkeypatch.setattr(calls.JittedFunction, "call", call)
    monkeypatch.setattr(resident, "InPlaceFunction", InPlaceFunction)
    monkeypatch.setattr(
        resident, "sequence", lambda runs: lambda: [x.play() for x, n in runs for _ in range(n)]
    )
    # Rows that are not yet written must be comparable too.
    monkeypatch.setattr(Replay, "_allocate", lambda replay, shape, dtype: torch.zeros(shape, dtype=dtype))
    return gpu
