"""The C++ kernels that compiled CPU graphs call, each built on first use.

Small batched products are most of an update. The BLAS inside torch is slow at narrow ones, and leaves
AVX-512 unused on AMD processors, so `matmul.cpp` replaces it in those cases.
"""

import functools

import torch
from torch import Tensor

from functional_rl._compiler.cpu import native, tape, toolchain

_OUT_AND_SIZES = ["float*", *["int64_t"] * 10]
_MATMULS = {
    torch.float32: native.packaged("matmul", ["const float*"] * 2 + _OUT_AND_SIZES),
    torch.bfloat16: native.packaged("matmul", ["const uint16_t*"] * 2 + _OUT_AND_SIZES, "#define BFLOAT16\n"),
}
_THREEFRY = native.packaged(
    "threefry", ["const int64_t*", "const int64_t*", "int64_t*", "int64_t", "int64_t"]
)

# A batched product, summed and returned in float32.
_NAME = "functional_rl::matmul"
torch.library.define(_NAME, "(Tensor a, Tensor b) -> Tensor")
torch.library.impl(_NAME, "default", lambda a, b: torch.bmm(a.float(), b.float()))
torch.library.register_fake(_NAME, lambda a, b: a.new_empty(*a.shape[:2], b.shape[2], dtype=torch.float32))
matmul = torch.ops.functional_rl.matmul.default

# A copy that Inductor must keep in memory, where it would otherwise recompute it at every use.
torch.library.define("functional_rl::stored", "(Tensor x) -> Tensor")
torch.library.impl("functional_rl::stored", "default", torch.clone)
torch.library.register_fake("functional_rl::stored", torch.empty_like)
stored = torch.ops.functional_rl.stored.default


def can_multiply(a: Tensor, b: Tensor) -> bool:
    """Whether `matmul` should stand in for `torch.bmm(a, b)`."""
    if a.device.type != "cpu" or a.dtype != b.dtype or a.dtype not in _MATMULS or a.numel() == 0:
        return False
    instructions, is_narrow = torch.backends.cpu.get_cpu_capability(), min(a.shape[-2], *b.shape[-2:]) <= 64
    if a.dtype == torch.bfloat16:
        # Torch's own product uses AMX, where there is that.
        has = torch.cpu.get_capabilities().get
        return instructions == "AVX512" and bool(has("avx512_bf16")) and not has("amx_bf16")
    return instructions == "AVX512" or (instructions == "AVX2" and is_narrow)


def run_matmul(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """Write `a @ b` into the contiguous `out`."""
    _MATMULS[a.dtype](a, b, out, *out.shape, a.shape[2], *a.stride(), *b.stride())


def run_threefry(key: Tensor, start: Tensor, *, out: Tensor) -> None:
    """Write the encrypted counters into the contiguous `out`."""
    _THREEFRY(key.contiguous(), start.contiguous(), out, start.numel(), out.shape[-1])


@functools.cache
def warm_up(tools: toolchain.Toolchain) -> None:
    """Start building the kernels, and the header that all generated code shares, while Python traces."""
    native.precompile_header(tools)
    tape.player.library.start()
    _THREEFRY.library.start()
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        _MATMULS[torch.float32].library.start()
