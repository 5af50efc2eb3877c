"""The functions of ``np.linalg`` for square matrices, each of which must fit whole."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.linalg.calls import (
    ITERATIVE_EIGH,
    ITERATIVE_SOLVER,
    LinalgCall,
    supported,
)
from contractile.api.numpy.constructors import eye
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import composed, require
from contractile.ir import build
from contractile.ir.linalg import lapack

_EighResult: Any = type(np.linalg.eigh([[1]]))
_SlogdetResult: Any = type(np.linalg.slogdet([[1]]))


@composed(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    call = LinalgCall(np.linalg.solve, ITERATIVE_SOLVER)
    matrix, right = call.matrices(a, square=True), supported(call.operand(b))
    columns = right if right.ndim > 1 else build.reshape(right, (right.size, 1))
    if not right.ndim or columns.shape[-2] != matrix.shape[-1]:
        raise ValueError(
            f"solve: b has shape {right.shape}, but needs a row for each of the "
            f"{matrix.shape[-1]} rows of a"
        )
    x = lapack.solve(matrix, columns)
    return call.array(x if right.ndim > 1 else build.reshape(x, x.shape[:-1]))


@composed(np.linalg.inv)
def _inv(a: Any) -> Array:
    call = LinalgCall(np.linalg.inv, ITERATIVE_SOLVER)
    return call.array(lapack.inv(call.matrices(a, square=True)))


@composed(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Array:
    call = LinalgCall(np.linalg.cholesky, ITERATIVE_SOLVER)
    return call.array(lapack.cholesky(call.matrices(a, square=True), bool(upper)))


@composed(np.linalg.det)
def _det(a: Any) -> Array:
    call = LinalgCall(np.linalg.det, ITERATIVE_EIGH)
    return call.array(lapack.det(call.matrices(a, square=True)))


@composed(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    call = LinalgCall(np.linalg.slogdet, ITERATIVE_EIGH)
    results = lapack.slogdet(call.matrices(a, square=True))
    return _SlogdetResult(*map(call.array, results))


@composed(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:
    call, triangle = LinalgCall(np.linalg.eigh, ITERATIVE_EIGH), _triangle(UPLO)
    results = lapack.eigh(call.matrices(a, square=True), triangle)
    return _EighResult(*map(call.array, results))


@composed(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Array:
    call, triangle = LinalgCall(np.linalg.eigvalsh, ITERATIVE_EIGH), _triangle(UPLO)
    return call.array(lapack.eigvalsh(call.matrices(a, square=True), triangle))


def _triangle(name: str) -> str:
    if name.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return name.upper()


@composed(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    """Multiply by repeated squaring, which works at any size unless ``n < 0``."""
    matrix = as_ours(a)
    require(matrix.ndim > 1 and matrix.size > 0 and isinstance(n, int | np.integer))
    if matrix.shape[-1] != matrix.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n == 0:
        unit = eye(matrix.shape[-1], dtype=matrix.dtype)
        return np.broadcast_to(unit, matrix.shape).copy()
    squares, power = [matrix if n > 0 else _inv(matrix)], abs(int(n))
    for _ in range(power.bit_length() - 1):
        squares.append(squares[-1] @ squares[-1])
    chosen = (x for bit, x in enumerate(squares) if power >> bit & 1)
    return reduce(operator.matmul, chosen)
