"""Sorts of the last axis. Equal values keep their order, and NaN comes last."""

from __future__ import annotations

from math import log2

import numpy as np

from contractile.ir.along_axis.keys import has_keys, keys_of
from contractile.ir.along_axis.rows import contiguous_rows
from contractile.ir.ops.apply import Output, costs

_ROW_SECONDS, _COMPARISON_SECONDS = 5e-8, 4e-10
_INDEX_BITS = 32


def sort_seconds(rows: Output) -> float:
    """Estimate the time to copy and sort some rows."""
    length = rows.shape[-1]
    return rows.size * (_COMPARISON_SECONDS * log2(2 * length) + _ROW_SECONDS / length)


@costs(workspace=lambda rows: rows.nbytes, seconds=sort_seconds)
def sort(rows: np.ndarray) -> np.ndarray:
    values = contiguous_rows(rows)
    values.sort()
    return values.reshape(rows.shape)


@costs(
    workspace=lambda rows: 3 * rows.nbytes + 20 * rows.size,
    seconds=lambda rows: 3 * sort_seconds(rows),
)
def argsort(rows: np.ndarray) -> np.ndarray:
    """Do ``np.argsort(rows, stable=True)`` by NumPy's unstable sorts, which use vector
    instructions and are several times faster for values of four bytes or more."""
    values, length = contiguous_rows(rows), rows.shape[-1]
    if not has_keys(rows.dtype) or rows.itemsize < 4 or length >> _INDEX_BITS:
        return np.argsort(values, stable=True).reshape(rows.shape)
    keys = keys_of(values)
    del values
    order: np.ndarray
    if rows.itemsize == 4:
        order = np.arange(length, dtype=np.uint64)
    else:
        order = np.argsort(keys)
        keys.sort()
        rises = keys[:, 1:] != keys[:, :-1]
        if rises.all():
            return order.reshape(rows.shape)
        # The number of each run of equal keys is a key that leaves room for an index.
        keys[:, 0], keys[:, 1:] = 0, rises
        np.cumsum(keys, -1, out=keys)
    packed = keys.astype(np.uint64, copy=False)
    packed <<= _INDEX_BITS
    packed |= order.view(np.uint64)
    packed.sort()
    packed &= 2**_INDEX_BITS - 1
    return packed.view(np.int64).reshape(rows.shape)
