"""Torch's operators in terms of our statements. An operator that is in none of these tables is left to torch."""

from functional_rl._compiler.cpu.operators import (  # noqa: F401
    arrangement,
    convolution,
    indexing,
    layers,
    pointwise,
    products,
    reductions,
)
from functional_rl._compiler.cpu.operators.tables import DECOMPOSITIONS, PRIMITIVES

__all__ = ["DECOMPOSITIONS", "PRIMITIVES"]
