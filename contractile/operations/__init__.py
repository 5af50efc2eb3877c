"""The public operations: each checks its arguments and builds nodes."""

# Importing these gives Array its methods, its operators and NumPy's functions.
from contractile.operations import (  # noqa: F401
    elementwise,
    indexing,
    products,
    reductions,
    views,
)
from contractile.operations.creation import asarray, from_function, open_array
from contractile.operations.general import einsum, sumproduct_pair, tensordot
from contractile.operations.layers import bilinear, bilinear_backward, linear, trilinear
from contractile.operations.matrices import batch_dot, batch_matmul, matmul
from contractile.operations.vectors import cross

__all__ = [
    "asarray",
    "batch_dot",
    "batch_matmul",
    "bilinear",
    "bilinear_backward",
    "cross",
    "einsum",
    "from_function",
    "linear",
    "matmul",
    "open_array",
    "sumproduct_pair",
    "tensordot",
    "trilinear",
]
