"""Fourier transforms of the last axis."""

from __future__ import annotations

from math import log2
from typing import Any

import numpy as np

from contractile.ir.ops.apply import Output, costs

# The seconds for each value at each level of a transform.
_BUTTERFLY_SECONDS = 5e-10
# The complex values of tables and buffers, for each value of one row. A length with a
# large prime factor is transformed as a convolution of over twice that length.
_TABLES, _TABLES_OF_A_CONVOLUTION = 3, 12
# Several rows are transformed together, in the lanes of a vector.
_LANES = 4


def _has_large_factor(length: int) -> bool:
    for factor in (2, 3, 5, 7, 11):
        while length % factor == 0:
            length //= factor
    return length > 1


def _workspace(rows: Output, name: str, n: int, norm: Any) -> int:
    count = rows.size // rows.shape[-1]
    width = np.promote_types(rows.dtype, np.complex128).itemsize
    tables = _TABLES_OF_A_CONVOLUTION if _has_large_factor(n) else _TABLES
    if name in ("rfft", "ihfft") and tables == _TABLES:
        width //= 2  # The rows and tables are real, and the result is half as long.
    # NumPy may widen the rows and the result, and conjugates them for ``hfft``.
    return width * (2 * rows.size + n * (count + tables * min(count, _LANES)))


def _seconds(rows: Output, name: str, n: int, norm: Any) -> float:
    levels = log2(2 * n) * (3 if _has_large_factor(n) else 1)
    return rows.size // rows.shape[-1] * n * levels * _BUTTERFLY_SECONDS


@costs(workspace=_workspace, seconds=_seconds)
def fourier_transform(rows: np.ndarray, name: str, n: int, norm: Any) -> np.ndarray:
    """Call the function of ``np.fft`` that has this name."""
    return getattr(np.fft, name)(rows, n, norm=norm)  # type: ignore[no-any-return]
