"""Compiles a segment for a GPU, with Inductor and Triton."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import fx

from functional_rl._base import threefry, torch_internals
from functional_rl._base.errors import InputError
from functional_rl._compiler import cache, inductor, overwrites, rewrites
from functional_rl._compiler.steps import Place

OPTIONS: dict[str, object] = {
    # Kernels assume the strides of cuDNN's results. A CUDA graph pays for the check only when it is captured.
    "size_asserts": True,
    # Padding is chosen by timing, so it would make results differ between processes.
    "shape_padding": False,
    # It would pass over an index that is out of range.
    "optimize_scatter_upon_const_tensor": False,
    # A CUDA graph leaves no overhead for a wrapper in C++ to save.
    "cpp_wrapper": False,
    # It folds int64 arithmetic, such as a key's counter, into index arithmetic, which Triton does in int32.
    "constant_and_index_propagation": False,
    # Made-up inputs index out of range, and are as large as a replay.
    "triton.autotune_at_compile_time": False,
    # A block size that is chosen by timing changes the order of a sum from one process to the next.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "autotune_local_cache": False,
}


def get_ready(device: torch.device) -> None:
    """Refuse to go on without what compiling needs, which Triton would report deep inside a traceback."""
    if device.type == "cuda" and (lack := _missing_tool()):
        raise InputError(
            f"jit on a GPU needs {lack}, or run without compiling (--no-jit, or frl.disable_jit() in Python)"
        )


def compile_graph(graph: fx.GraphModule, inputs: list[Place], device: torch.device) -> torch_internals.FlatFn:
    """The segment as a function of tensors like `inputs`, which launches its kernels."""
    rewrites.prepare(graph)
    key = (cache.package_digest(), identity(device), OPTIONS, inputs, graph.code)
    with cache.entry(*key) as folder, cache.lent_to_inductor(folder):
        # Inside the block, because importing Inductor sets its cache's variable if there is none.
        _register_lowerings()
        return inductor.compile_graph(graph, inputs, OPTIONS, overwrites.make_safe)


def identity(device: torch.device) -> object:
    """What generated code depends on, besides its graph."""
    return device.type == "cuda" and (torch.cuda.get_device_name(device), torch.version.cuda)


def _missing_tool() -> str | None:
    """Triton builds a Python extension in C to launch its kernels. This looks where it does."""
    if importlib.util.find_spec("triton") is None:
        return "Triton. Install the version that this build of torch asks for"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler, and found no {' or '.join(compilers)}. Install gcc, point CC at a compiler"
    # Debian's own scheme names a folder under /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme)["include"]
    searched = [headers, *(x for name in ("CPATH", "C_INCLUDE_PATH") for x in os.getenv(name, "").split(":"))]
    if not any(Path(folder, "Python.h").is_file() for folder in searched):
        return f"Python.h, which is not in {headers}. Install Python's headers (python3-dev on Debian)"
    return None


@functools.cache
def _register_lowerings() -> None:
    """Teach Inductor our own operators."""
    inductor.lower(threefry.threefry, inductor.as_cipher(threefry.encrypt))
    inductor.lower(overwrites.buffered, inductor.as_buffer)
    inductor.lower(rewrites.rounded, inductor.as_rounding)
