"""The public operations: each checks its arguments and builds nodes."""

# Importing this gives Array its methods, its operators and NumPy's functions.
from contractile.operations import methods  # noqa: F401
from contractile.operations.general import einsum, sumproduct_pair, tensordot
from contractile.operations.layers import bilinear, bilinear_backward, linear, trilinear
from contractile.operations.matrices import batch_dot, batch_matmul, matmul
from contractile.operations.vectors import cross

__all__ = [
    "batch_dot",
    "batch_matmul",
    "bilinear",
    "bilinear_backward",
    "cross",
    "einsum",
    "linear",
    "matmul",
    "sumproduct_pair",
    "tensordot",
    "trilinear",
]
