"""The C++ kernels that compiled CPU graphs call, each built on first use.

Small batched products are most of an update. The BLAS inside torch is slow at narrow ones, and leaves
AVX-512 unused on AMD processors, so `matmul.cpp` replaces it in those cases.
"""

import functools
from typing import Any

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

C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int64: "int64_t"}
_ORDERS = {
    dtype: native.packaged(
        "order", [f"const {name}*", "int64_t*", *["int64_t"] * 3], f"#define NUMBER {name}\n"
    )
    for dtype, name in C_TYPES.items()
}
_RECURRENCES = {
    dtype: native.packaged(
        "recurrence", [*[f"const {name}*"] * 2, f"{name}*", *["int64_t"] * 2], f"#define NUMBER {name}\n"
    )
    for dtype, name in C_TYPES.items()
}
_WINDOWS = native.packaged("windows", ["const float*", "float*", *["int64_t"] * 11])

# A batched product, summed and returned in float32.
_NAME = "functional_rl::matmul"
torch.library.define(_NAME, "(Tensor a, Tensor b) -> Tensor")
torch.library.impl(_NAME, "default", lambda a, b: torch.bmm(a.float(), b.float()))
torch.library.register_fake(_NAME, lambda a, b: a.new_empty(*a.shape[:2], b.shape[2], dtype=torch.float32))
matmul = torch.ops.functional_rl.matmul.default

# `(keys [..., n], descending)` to the order of a stable sort, in which NaN is the largest.
_NAME = "functional_rl::order"
torch.library.define(_NAME, "(Tensor keys, bool descending) -> Tensor")
torch.library.impl(
    _NAME, "default", lambda keys, descending: keys.argsort(stable=True, descending=descending)
)
torch.library.register_fake(_NAME, lambda keys, descending: keys.new_empty(keys.shape, dtype=torch.int64))
order = torch.ops.functional_rl.order.default

# The CPU's form of `sum_backwards`.
_NAME = "functional_rl::recurrence"
torch.library.define(_NAME, "(Tensor x, Tensor decay) -> Tensor")
torch.library.register_fake(_NAME, lambda x, decay: x.new_empty(x.shape))
recurrence = torch.ops.functional_rl.recurrence.default

# Images, [B, H, W, C], to a convolution's windows, [B, rows, columns, height, width, C], and the adjoint.
_NAME = "functional_rl::windows"
torch.library.define(_NAME, "(Tensor x, SymInt[] shape, int down, int across) -> Tensor")
torch.library.register_fake(_NAME, lambda x, shape, down, across: x.new_empty(shape))
windows = torch.ops.functional_rl.windows.default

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


def run_threefry(key: Tensor, start: Tensor, *, numbers: Any, out: Tensor) -> None:
    """Write the encrypted counters into the contiguous `out`."""
    _THREEFRY(key.contiguous(), start.contiguous(), out, start.numel(), out.shape[-1])


def run_order(keys: Tensor, *, numbers: tuple[bool], out: Tensor) -> None:
    _ORDERS[keys.dtype](keys.contiguous(), out, keys.shape[:-1].numel(), keys.shape[-1], int(*numbers))


def run_recurrence(x: Tensor, decay: Tensor, *, out: Tensor) -> None:
    _RECURRENCES[x.dtype](x.contiguous(), decay.contiguous(), out, len(x), x.shape[1:].numel())


def run_windows(x: Tensor, *, numbers: tuple[Any, int, int], out: Tensor) -> None:
    images, cut = (x, out) if x.ndim == 4 else (out, x)
    _WINDOWS(x.contiguous(), out, int(x.ndim != 4), *images.shape, *cut.shape[1:5], *numbers[1:])


@functools.cache
def warm_up(tools: toolchain.Toolchain) -> None:
    """Start building the kernels, and the header that all generated code shares, while Python traces."""
    native.precompile_header(tools)
    tape.player.library.start()
    _THREEFRY.library.start()
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        _MATMULS[torch.float32].library.start()
