"""The standard's linear algebra that is also outside ``linalg``."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, returned

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]


def matmul(x1: Array, x2: Array, /) -> Array:
    return returned(np.matmul(lazy(x1), lazy(x2)))


def matrix_transpose(x: Array, /) -> Array:
    return returned(np.matrix_transpose(lazy(x)))


def tensordot(x1: Array, x2: Array, /, *, axes: Any = 2) -> Array:
    return returned(np.tensordot(lazy(x1), lazy(x2), axes))


def vecdot(x1: Array, x2: Array, /, *, axis: Any = -1) -> Array:
    return returned(np.vecdot(lazy(x1), lazy(x2), axis=axis))  # type: ignore[call-overload]
