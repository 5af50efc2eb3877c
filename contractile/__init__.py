"""Tensor contractions on arrays of any size, inside a memory budget.

The names in ``__all__``, and those of ``contractile.xarray``, are the public interface.

>>> import contractile as ct
>>> ct.compute(ct.einsum("ik,kj->ij", [[1, 2]], [[3], [4]]))
array([[11]])
"""

from importlib import import_module as _import_module
from importlib.metadata import version as _version

from contractile import system as _system  # noqa: F401 (It refuses Windows.)

# isort: split
from contractile import array_api, linalg
from contractile.api import (
    apply_gufunc,
    batch_dot,
    batch_matmul,
    bilinear,
    bilinear_backward,
    cross,
    einsum,
    grad,
    group_reduce,
    linear,
    matmul,
    sumproduct_pair,
    tensordot,
    trilinear,
    value_and_grad,
)
from contractile.api.array import Array
from contractile.api.creation import asarray, from_function
from contractile.api.creation import open_array as open
from contractile.api.expressions import expression
from contractile.api.persisting import persist
from contractile.driver import compute, plan, store
from contractile.explaining import explain
from contractile.importing import after_import as _after_import
from contractile.partition import Plan
from contractile.scheduler_config import cluster

__version__ = _version("contractile")

# Anyone may put an Array into a DataArray, without ``contractile.xarray``.
_after_import("xarray", lambda: _import_module("contractile.xarray.hooks"))

__all__ = [
    "Array",
    "Plan",
    "apply_gufunc",
    "array_api",
    "asarray",
    "batch_dot",
    "batch_matmul",
    "bilinear",
    "bilinear_backward",
    "cluster",
    "compute",
    "cross",
    "einsum",
    "explain",
    "expression",
    "from_function",
    "grad",
    "group_reduce",
    "linalg",
    "linear",
    "matmul",
    "open",
    "persist",
    "plan",
    "store",
    "sumproduct_pair",
    "tensordot",
    "trilinear",
    "value_and_grad",
]
