"""Copies of a slice in which each row is contiguous, as NumPy's fast sorts need."""

from __future__ import annotations

from math import prod

import numpy as np

# A transposing copy takes so many values of each row at a time, so that the cache lines
# which it reads stay in the nearest cache until all their values have been used.
_BAND = 256


def contiguous_rows(values: np.ndarray, rank: int = 1) -> np.ndarray:
    """Copy an array to a matrix, each row of which holds its last ``rank`` axes."""
    rows = np.empty(values.shape, values.dtype)
    length = values.shape[-1]
    is_strided = values.size > length and values.strides[-1] > 16 * values.itemsize
    step = _BAND if is_strided else length
    for start in range(0, length, step):
        rows[..., start : start + step] = values[..., start : start + step]
    return rows.reshape(-1, prod(values.shape[values.ndim - rank :]))
