"""The public operations: each checks its arguments and builds nodes."""

# Importing this gives Array its methods, its operators and NumPy's functions.
from contractile.api import linear_operators, persisting  # noqa: F401
from contractile.api.contractions.cross_product import cross
from contractile.api.contractions.general import einsum, sumproduct_pair, tensordot
from contractile.api.contractions.layers import (
    bilinear,
    linear,
    trilinear,
)
from contractile.api.contractions.matrix_products import batch_dot, batch_matmul, matmul
from contractile.api.gradients import bilinear_backward, grad, value_and_grad
from contractile.api.groups import group_reduce
from contractile.api.gufuncs import apply_gufunc
from contractile.api.linalg import (  # noqa: F401
    decompositions,
    least_squares,
    polynomial_fit,
    square,
)
from contractile.api.numpy import methods  # noqa: F401

__all__ = [
    "apply_gufunc",
    "batch_dot",
    "batch_matmul",
    "bilinear",
    "bilinear_backward",
    "cross",
    "einsum",
    "grad",
    "group_reduce",
    "linear",
    "matmul",
    "sumproduct_pair",
    "tensordot",
    "trilinear",
    "value_and_grad",
]
