"""Runs the code that Inductor wrote for a GPU on CPU tensors, with its kernels in Triton's interpreter.

Triton chooses between compiling and interpreting when it is imported, so this needs a process of its own.
"""

import dataclasses
import functools
import importlib
import os
import pickle
import re
import types

from tests.cuda_check import races

# Calls to the GPU that have no meaning here.
_DEVICE_CALLS = r"^( +)(torch\.cuda\.set_device\(.*|\w+ = get_raw_stream\(.*|assert_alignment\(.*)$"
_CHECK_OF_A_CALL = r"assert_size_stride\((buf\d+), (.*), 'torch\.ops\..*'\)"
_TORCH_NAMES = {"isnan": "isnan", "isinf": "isinf", "nearbyint": "round", "llrint": "round"}


class _MathLibrary:
    """NVIDIA's libdevice, which the interpreter lacks, by torch's functions of the same names."""

    def __getattr__(self, name):
        import torch
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle, interpreter_semantic

        def call(*operands):
            operands = [interpreter_semantic.to_tensor(x) for x in operands]
            result = getattr(torch, _TORCH_NAMES.get(name, name))(
                *(torch.tensor(x.handle.data) for x in operands)
            )
            dtype = tl.int1 if result.dtype == torch.bool else operands[0].dtype
            is_block = any(x.type.is_block() for x in operands)
            kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
            return tl.tensor(TensorHandle(result.numpy(), dtype), kind)

        return call


def _narrowed(usual, x, kind):
    """The interpreter cuts a float32 down to bfloat16, where a GPU rounds it to the nearest."""
    import torch
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    if kind.scalar != tl.bfloat16:
        return usual(x, kind)
    return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy as np
    from torch._inductor.runtime import triton_helpers
    from triton.runtime.interpreter import interpreter_builder as builder

    # The code may call our own operators.
    importlib.import_module("functional_rl.ops")

    def check_indices(condition, message):
        assert condition.data.all(), message

    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    builder.create_assert = check_indices
    builder.create_fp_trunc = functools.partial(_narrowed, builder.create_fp_trunc)
    races.watch(builder)
    triton_helpers.libdevice = _MathLibrary()
    triton_helpers.set_driver_to_gpu = lambda: None
    # Lanes that are masked out hold anything.
    np.seterr(all="ignore")


def _kernel(launches, name, source, device_str):
    from torch._inductor.codecache import PyCodeCache

    plain = re.sub(r"@triton_heuristics\..*?(?=@triton\.jit)", "", source, count=1, flags=re.S)
    # The interpreter would call `int` on an array of one number, which NumPy no longer allows.
    plain = re.sub(r"range\(0, r\d_numel", r"\g<0>.handle.data.item()", plain)
    kernel, (blocks, grid) = getattr(PyCodeCache.load(plain), name), launches[name]

    def run(*args, stream):
        sizes = dict(zip(kernel.arg_names, args, strict=False))
        exec(grid, sizes)
        with races.refused(name):
            kernel[sizes["grid"]](*args, **blocks)

    return types.SimpleNamespace(run=run)


@functools.cache
def _loaded(code, launches):
    code = re.sub(_DEVICE_CALLS, r"\1pass", code, flags=re.M)
    code = re.sub(r"with torch\.cuda\._DeviceGuard\(0\):", "if True:", code)
    code = re.sub(r"stream=\w+", "stream=None", code)
    code = re.sub(r"^from torch\._C import _cuda.*$", "", code, flags=re.M)
    code = code.replace("device(type='cuda', index=0)", "device('cpu')").replace(
        "empty_strided_cuda(", "poisoned("
    )
    code = re.sub(_CHECK_OF_A_CALL, r"\1 = restrided(\1, \2)", code)
    code = code.replace("async_compile.triton(", "kernel(")
    module = {
        "__name__": "generated",
        "kernel": functools.partial(_kernel, pickle.loads(launches)),
        "poisoned": _poisoned,
        "restrided": _restrided,
    }
    exec(code, module)
    return module["call"]


def _poisoned(shape, strides, dtype):
    """New memory, which spoils any result that reads it before it is written."""
    import torch

    x = torch.empty_strided(shape, strides, dtype=dtype)
    x.untyped_storage().fill_(255)
    return x


def _restrided(x, shape, strides):
    """The result of one of the CPU's functions, laid out as Inductor expects it of a GPU's."""
    assert x.shape == shape
    return x if x.stride() == strides else _poisoned(shape, strides, x.dtype).copy_(x)


def run(code, launches, inputs):
    """Return the results, the inputs as the code left them, and how many elements its kernels stored.

    All go pickled, so that none share memory.
    """
    tensors, before = pickle.loads(inputs), races.LOG.stored
    results = list(_loaded(code, launches)(list(tensors)))
    return pickle.dumps((results, tensors, races.LOG.stored - before))
