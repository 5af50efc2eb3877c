"""Ways through the rows of a slice, however it lies in memory."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod

import numpy as np

# A transposing copy takes so many values of each row at a time, so that the cache lines
# which it reads stay in the nearest cache until all their values have been used.
_BAND = 256


def contiguous_rows(values: np.ndarray, rank: int = 1) -> np.ndarray:
    """Copy an array to a matrix, each row of which holds its last ``rank`` axes.

    NumPy's fast sorts need such rows.
    """
    rows = np.empty(values.shape, values.dtype)
    length = values.shape[-1]
    is_strided = values.size > length and values.strides[-1] > 16 * values.itemsize
    step = _BAND if is_strided else length
    for start in range(0, length, step):
        rows[..., start : start + step] = values[..., start : start + step]
    return rows.reshape(-1, prod(values.shape[values.ndim - rank :]))


def row_pieces(values: np.ndarray, most: int) -> Iterator[tuple[slice, ...]]:
    """Yield the indices of parts of up to ``most`` values, in the order of memory."""
    sides = [1] * values.ndim
    for axis in np.argsort(np.abs(values.strides), kind="stable"):
        sides[axis] = max(1, min(values.shape[axis], most // prod(sides)))
    starts = map(range, [0] * values.ndim, values.shape, sides)
    for corner in product(*starts):
        yield tuple(slice(at, at + n) for at, n in zip(corner, sides, strict=True))
