"""``np.linalg.lstsq``, for a matrix with one short side and any number of targets."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.linalg.calls import ITERATIVE_SOLVER, LinalgCall, supported
from contractile.api.linalg.decompositions import thin_svd
from contractile.api.numpy.table import composed, require
from contractile.ir import Node, build
from contractile.ir.linalg import lapack, tsqr
from contractile.ir.ops.row_factor import row_factor

# So many targets, or as many as there are columns, are factored with the matrix.
_FEW_TARGETS = 64

Solution = tuple[Any, Any, Any, Any]
"""The solutions, the squared residual of each, the rank and the singular values."""


@composed(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> Solution:
    call = LinalgCall(np.linalg.lstsq, ITERATIVE_SOLVER)
    matrix, given = supported(call.operand(a)), supported(call.operand(b))
    targets = build.reshape(given, (given.size, 1)) if given.ndim == 1 else given
    for node in matrix, targets:
        if node.ndim != 2:
            raise np.linalg.LinAlgError(
                f"{node.ndim}-dimensional array given. Array must be two-dimensional"
            )
    (rows, columns), dtype = matrix.shape, lapack.result_dtype(matrix, targets)
    if targets.shape[0] != rows:
        raise np.linalg.LinAlgError("Incompatible dimensions")
    require(rcond is None or isinstance(rcond, int | float | np.integer | np.floating))
    rcond = float(np.finfo(float).eps * max(rows, columns) if rcond is None else rcond)
    is_wide = tsqr.is_tall(lapack.transposed(matrix))
    has_many_targets = targets.shape[1] > max(columns, _FEW_TARGETS)
    method = _by_svd if is_wide or has_many_targets else _by_joint_factor
    x, squares, rank, values = method(
        call, build.cast(matrix, dtype), build.cast(targets, dtype), rcond
    )
    real = np.finfo(dtype).dtype
    if rows > columns:  # As in NumPy, they are empty unless the rank is full.
        residuals = squares.astype(real)[
            np.broadcast_to(rank == columns, squares.shape)
        ]
    else:
        residuals = call.array(build.load(np.empty(0, real)))
    x = x.astype(dtype)
    return x[:, 0] if given.ndim == 1 else x, residuals, rank, values.astype(real)


def _by_joint_factor(call: LinalgCall, a: Node, b: Node, rcond: float) -> Solution:
    """Reduce the rows of ``[a, b]`` in one pass, and solve what is left."""
    if not tsqr.is_tall(build.concat([a, b], 1)):
        x, squares, rank, values = map(call.array, lapack.lstsq(a, b, rcond))
        return x, squares, rank, values
    is_finite: Any = None
    if b.shape[1] > 1:  # One target's NaN must not reach the others.
        finite = build.elementwise(np.isfinite, b)
        b, is_finite = (
            build.elementwise(np.where, finite, b, 0),
            call.array(finite).all(0),
        )
    factor = row_factor(a, b)
    rows, columns = map(range, factor.shape)
    parts = (columns[: a.shape[1]], columns[a.shape[1] :])
    small, targets = (build.take(factor, [rows, part]) for part in parts)
    x, squares, rank, values = map(call.array, lapack.lstsq(small, targets, rcond))
    if is_finite is None:
        return x, squares, rank, values
    kept = [np.where(is_finite, y, np.nan) for y in (x, squares)]
    return kept[0], kept[1], rank, values


def _by_svd(call: LinalgCall, a: Node, b: Node, rcond: float) -> Solution:
    """Apply the pseudo-inverse one factor at a time, which keeps the residual small."""
    wide = lapack.double_dtype(a)
    u, values, vh = map(call.array, thin_svd(build.cast(a, wide)))
    targets: Array = call.array(b, wide)
    # LAPACK takes its own precision for a limit that is out of range.
    limit = rcond if 0 < rcond < 1 else np.finfo(float).eps / 2
    is_kept = values > limit * values[0]
    divisors = np.where(is_kept, values, np.inf)[:, None]
    x = vh.conj().T @ (u.conj().T @ targets / divisors)
    squares = (abs(targets - call.array(a, wide) @ x) ** 2).sum(0)
    return x, squares, is_kept.sum(dtype=np.int32), values
