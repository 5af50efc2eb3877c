"""The standard's linear algebra extension, over ``np.linalg``."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, returned
from contractile.array_api._products import matmul, matrix_transpose, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    return returned(np.linalg.cholesky(lazy(x), upper=upper))


def cross(x1: Array, x2: Array, /, *, axis: Any = -1) -> Array:
    return returned(np.linalg.cross(lazy(x1), lazy(x2), axis=axis))


def det(x: Array, /) -> Array:
    return returned(np.linalg.det(lazy(x)))


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    return returned(np.linalg.diagonal(lazy(x), offset=offset))


def eigh(x: Array, /) -> Any:
    return returned(np.linalg.eigh(lazy(x)))


def eigvalsh(x: Array, /) -> Array:
    return returned(np.linalg.eigvalsh(lazy(x)))


def inv(x: Array, /) -> Array:
    return returned(np.linalg.inv(lazy(x)))


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return returned(np.linalg.matrix_norm(lazy(x), keepdims=keepdims, ord=ord))


def matrix_power(x: Array, n: Any, /) -> Array:
    return returned(np.linalg.matrix_power(lazy(x), n))


def matrix_rank(x: Array, /, *, rtol: Any = None) -> Array:
    return returned(np.linalg.matrix_rank(lazy(x), rtol=rtol))


def outer(x1: Array, x2: Array, /) -> Array:
    return returned(np.linalg.outer(lazy(x1), lazy(x2)))


def pinv(x: Array, /, *, rtol: Any = None) -> Array:
    return returned(np.linalg.pinv(lazy(x), rtol=rtol))


def qr(x: Array, /, *, mode: Any = "reduced") -> Any:
    return returned(np.linalg.qr(lazy(x), mode))


def slogdet(x: Array, /) -> Any:
    return returned(np.linalg.slogdet(lazy(x)))


def solve(x1: Array, x2: Array, /) -> Array:
    return returned(np.linalg.solve(lazy(x1), lazy(x2)))


def svd(x: Array, /, *, full_matrices: bool = True) -> Any:
    return returned(np.linalg.svd(lazy(x), full_matrices))


def svdvals(x: Array, /) -> Array:
    return returned(np.linalg.svdvals(lazy(x)))


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return returned(np.linalg.trace(lazy(x), offset=offset, dtype=dtype))


def vector_norm(
    x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Array:
    return returned(
        np.linalg.vector_norm(lazy(x), axis=axis, keepdims=keepdims, ord=ord)
    )
