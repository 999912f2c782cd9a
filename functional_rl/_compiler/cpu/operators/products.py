"""Matrix products, and the cipher behind keys.

Small batched products are most of an update. The BLAS inside torch is slow at narrow ones, and leaves AVX-512
unused on AMD processors, so `cpp/matmul.cpp` does them all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functional_rl._base.threefry import WORD
from functional_rl._base.tracer.shapes import Form
from functional_rl._compiler.cpu.building import Builder, blank, form
from functional_rl._compiler.cpu.expressions import cast
from functional_rl._compiler.cpu.operators.tables import decomposition, primitive
from functional_rl._compiler.cpu.statements import Call, Product, View

# A batched product of float32 or float64. With `paired`, each float32 holds two bfloat16 along the sum.
_NAME = "functional_rl::matmul"
torch.library.define(_NAME, "(Tensor a, Tensor b, bool paired=False) -> Tensor")
torch.library.register_fake(_NAME, lambda a, b, paired=False: a.new_empty(*a.shape[:2], b.shape[2]))

# With fewer columns than this, a product leaves most of a vector's lanes idle.
_NARROW = 8
# A sum over this many terms or fewer is quickest with the rows of its right side at hand.
_SHALLOW = 8


@primitive("matmul")
def _matmul(builder: Builder, like: Form, left: View, right: View, paired: bool = False) -> View:
    is_swapped = like.shape[2] < _NARROW <= like.shape[1]
    if is_swapped:
        left, right = right.permuted(0, 2, 1), left.permuted(0, 2, 1)
    if right.shape[1] <= _SHALLOW and right.strides[2] != 1:
        right = builder.contiguous(right)
    out = blank(form((*left.shape[:2], right.shape[2]), like.dtype))
    builder.statements.append(Product(left, right, out, is_paired=paired))
    return out.permuted(0, 2, 1) if is_swapped else out


def bfloat16_instructions() -> str | None:
    has = torch.cpu.get_capabilities().get
    return "amx" if has("amx_bf16") else "pairs" if has("avx512_bf16") else None


def _in_pairs(x: Tensor) -> Tensor:
    """Matrices [G, N, K] of bfloat16 as [G, N, K / 2] of float32, each of which holds two neighbours."""
    is_by_column = x.stride(1) == 1
    pairs: Tensor = (torch.constant_pad_nd(x, [0, 1]) if x.shape[2] % 2 else x).unflatten(2, (-1, 2))
    pairs = pairs.transpose(1, 2) if is_by_column else pairs
    words = pairs.clone(memory_format=torch.contiguous_format).view(torch.float32).squeeze(3)
    return words.mT if is_by_column else words


@decomposition("bmm")
def product(left: Tensor, right: Tensor) -> Any:
    """Half precision is summed and returned in float32."""
    if not left.is_floating_point() or left.dtype != right.dtype:
        return NotImplemented
    if not left.numel() or not right.numel():
        return left.new_zeros(*left.shape[:2], right.shape[2])
    is_thin = 1 in (left.shape[2], right.shape[2])
    instructions = bfloat16_instructions() if left.dtype == torch.bfloat16 and not is_thin else None
    if instructions == "amx":
        return NotImplemented
    if instructions == "pairs":
        return torch.ops.functional_rl.matmul(_in_pairs(left), _in_pairs(right.mT).mT, True)
    left, right = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (left, right))
    # As multiplications and sums, these fuse with their neighbours.
    if left.shape[2] == 1:
        return left * right
    if right.shape[2] == 1:
        return (left * right.mT).sum(2, keepdim=True)
    return torch.ops.functional_rl.matmul(left, right)


@decomposition("mm")
def _mm(left: Tensor, right: Tensor) -> Any:
    result = product(left[None], right[None])
    return result if result is NotImplemented else result[0]


@decomposition("mv")
def _mv(matrix: Tensor, vector: Tensor) -> Any:
    result = _mm(matrix, vector[:, None])
    return result if result is NotImplemented else result[:, 0]


@decomposition("dot", "vdot", widen=True)
def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum()


def _define_with_addend(name: str, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    @decomposition(name)
    def added(addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> object:
        if not alpha or addend.dtype != left.dtype or (result := multiply(left, right)) is NotImplemented:
            return NotImplemented
        result = result if alpha == 1 else result * alpha
        return result.add(addend, alpha=beta) if beta else result


for _name, _multiply in {"addmm": _mm, "baddbmm": product, "addmv": _mv}.items():
    _define_with_addend(_name, _multiply)


@primitive("threefry")
def _threefry(builder: Builder, like: Form, key: View, start: View, count: int) -> View:
    words = blank(form(like.shape, torch.int32))
    if words.size:
        inputs = [builder.contiguous(key), builder.contiguous(start)]
        builder.statements.append(Call("threefry", inputs, [words], [start.size, count], 4 * words.size))
    return builder.map(like, lambda indices: cast(words.at(indices), torch.int64) & WORD)
