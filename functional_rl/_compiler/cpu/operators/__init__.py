"""Torch's operators in terms of our statements. One that is in neither table is left to torch."""

from functional_rl._compiler.cpu.operators import (  # noqa: F401
    arrangement,
    convolution,
    indexing,
    layers,
    pointwise,
    pooling,
    products,
    reductions,
)
from functional_rl._compiler.cpu.operators.tables import DECOMPOSITIONS, PRIMITIVES

__all__ = ["DECOMPOSITIONS", "PRIMITIVES"]
