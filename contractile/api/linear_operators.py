"""The methods by which SciPy's iterative solvers take a lazy matrix as it is."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from contractile import driver
from contractile.api.array import METHODS, Array, as_array
from contractile.api.regrouping import regrouped_product
from contractile.dask_interop import as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.driver.invariants import Invariants
from contractile.ir import Node, build

_INVARIANTS: WeakKeyDictionary[Node, Invariants] = WeakKeyDictionary()


def _product(name: str, matrix: Array, values: Any) -> np.ndarray:
    """Multiply by a vector or a matrix, as the method of SciPy's with this name."""
    if matrix.ndim != 2:
        raise ValueError(f"{name}: needs a matrix, not an array of {matrix.shape}")
    is_adjoint, values = name.startswith("r"), np.asarray(values)
    length = matrix.shape[0 if is_adjoint else 1]
    if name.endswith("vec"):
        fits, wanted = values.shape in [(length,), (length, 1)], f"({length},)"
    else:
        fits, wanted = values.ndim == 2 and len(values) == length, f"({length}, k)"
    if not fits:
        raise ValueError(
            f"{name}: a matrix of shape {matrix.shape} needs an operand of shape "
            f"{wanted}, not {values.shape}"
        )
    lazy = as_lazy(matrix, f"{name}: the matrix")
    known = _INVARIANTS.get(lazy.node)
    if known is None or not known.are_current():
        known = _INVARIANTS[lazy.node] = Invariants(name, lazy)
    node = known.program or lazy.node
    # Conjugating the operand and the result spares doing so to the matrix.
    conjugates = is_adjoint and matrix.dtype.kind == "c"
    # One layout, so that one plan serves every call.
    values = np.ascontiguousarray(values.conj() if conjugates else values)
    operand = as_array(as_lazy(values, f"{name}: the operand"))
    node = build.transpose(node, [1, 0]) if is_adjoint else node
    result = _applied(node, operand, lazy.memory)
    return result.conj() if conjugates else result


def _applied(matrix: Node, operand: Array, memory: int | None) -> np.ndarray:
    """Compute a product regrouped, or as written if that overflows or meets NaN."""
    if (regrouped := regrouped_product(matrix, operand)) is not None:
        with np.errstate(all="ignore"):
            result: np.ndarray = driver.compute(regrouped, memory=memory)
        if np.isfinite(result).all():
            return result
    result = driver.compute(as_array(from_node(matrix)) @ operand, memory=memory)
    return result


for _name in ("matvec", "rmatvec", "matmat", "rmatmat"):
    METHODS[_name] = partial(_product, _name)
