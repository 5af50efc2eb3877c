"""Numba loops for work that BLAS does not serve. Importing this loads Numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np


def _compile(**options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # no folder to cache in, as in a read-only container
            return numba.njit(nogil=True, **options)(function)

    return decorate


@_compile()
def cross_packed(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Cross products of vectors that lie one after another in flat arrays."""
    for vector in range(out.size // 3):
        i = 3 * vector
        a0, a1, a2 = a[i], a[i + 1], a[i + 2]
        b0, b1, b2 = b[i], b[i + 1], b[i + 2]
        out[i] = a1 * b2 - a2 * b1
        out[i + 1] = a2 * b0 - a0 * b2
        out[i + 2] = a0 * b1 - a1 * b0


@_compile()
def cross_strided(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Cross products of the rows of arrays with any strides."""
    for i in range(out.shape[0]):
        a0, a1, a2 = a[i, 0], a[i, 1], a[i, 2]
        b0, b1, b2 = b[i, 0], b[i, 1], b[i, 2]
        out[i, 0] = a1 * b2 - a2 * b1
        out[i, 1] = a2 * b0 - a0 * b2
        out[i, 2] = a0 * b1 - a1 * b0
