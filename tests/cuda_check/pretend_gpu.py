"""Has Inductor write its code for an H100, and Triton build it for that card, on a machine without one."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, graph, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

DEVICE, TARGET = torch.device("cuda", 0), GPUTarget("cuda", 90, 32)
H100 = types.SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20,
)
KERNEL = re.compile(r"^(\w+) = async_compile\.triton\('\w+', '''(.*?)''', device_str='cuda'\)", re.S | re.M)
_DEVICE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


class _Written(BaseException):
    """Carries the code out of Inductor, which would go on to load it."""


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return func(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))


@contextlib.contextmanager
def installed():
    """Inside the block, torch answers questions about device 0 as it would for the card."""
    _accept_the_device()
    folder = joint_graph.UniformValueConstantFolder

    def on_the_host(method):
        def call(*args, **kwargs):
            with _OnTheHost():
                return method(*args, **kwargs)

        return call

    def stop_at_the_code(lowering):
        raise _Written(lowering.codegen()[0].value)

    stand_ins = {
        (torch.cuda, "get_device_properties"): lambda device=None: H100,
        (torch.cuda, "get_device_capability"): lambda device=None: (H100.major, H100.minor),
        (torch.cuda, "current_device"): lambda: 0,
        (CudaInterface, "get_device_properties"): staticmethod(lambda device=None: H100),
        (CudaInterface, "is_bf16_supported"): staticmethod(lambda including_emulation=False: True),
        (CudaInterface, "current_device"): staticmethod(lambda: 0),
        (CudaInterface.Worker, "get_device_properties"): staticmethod(lambda device=None: H100),
        (scheduler, "has_triton"): lambda: True,
        (_triton, "triton_hash_with_backend"): lambda: "no driver",
        (triton_helpers, "set_driver_to_gpu"): lambda: None,
        (fake_tensor, "init_gpu_context"): lambda device: None,
        (joint_graph, "lazy_init"): lambda *args, **kwargs: None,
        (folder, "__init__"): on_the_host(folder.__init__),
        (folder, "run"): on_the_host(folder.run),
        (graph.GraphLowering, "compile_to_module"): stop_at_the_code,
    }
    with contextlib.ExitStack() as stack:
        for (owner, name), value in stand_ins.items():
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(config.patch(compile_threads=1, fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield


@functools.cache
def _accept_the_device():
    """Even indexing a tensor without values makes its device current, which a CPU build of torch cannot."""
    if torch.backends.cuda.is_built():
        return
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/guard.so"
        command = [
            os.environ.get("CXX", "g++"),
            "-std=c++20",
            "-shared",
            "-fPIC",
            "-x",
            "c++",
            "-",
            "-o",
            library,
        ]
        paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"]
        subprocess.run(command + paths, input=_DEVICE_GUARD, text=True, check=True)
        ctypes.CDLL(library)


def code_written_by(compile_graph):
    """The Python module, with Triton's kernels inside, that Inductor writes during `compile_graph()`."""
    try:
        with installed():
            compiled = compile_graph()
    except _Written as written:
        return written.args[0]
    raise AssertionError(f"Inductor wrote no code for {compiled}")


def build_kernels(code):
    """Build each kernel to machine code, with the settings that it would be launched with. Return those."""
    launches = {}
    for name, source in KERNEL.findall(code):
        with installed():
            tuner = getattr(PyCodeCache.load(source), name)
        assert len(tuner.configs) == 1, f"{name} would choose between block sizes by timing them"
        [chosen], meta = tuner.configs, tuner.triton_meta
        blocks = {key: value for key, value in chosen.kwargs.items() if key in meta["signature"]}
        parsed = triton.compiler.ASTSource(
            tuner.fn, meta["signature"], meta["constants"] | blocks, meta["configs"][0]
        )
        options = {"num_warps": chosen.num_warps, "debug": True, "sanitize_overflow": False}
        assert triton.compile(parsed, target=TARGET, options=options).asm["cubin"]
        grid = GridExpr.from_meta(tuner.inductor_meta, chosen)
        launches[name] = (
            blocks,
            "\n".join([*grid.prefix, f"grid = {grid.x_grid}, {grid.y_grid}, {grid.z_grid}"]),
        )
    return launches
