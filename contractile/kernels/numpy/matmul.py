"""Matrix products through NumPy, which other threads can overlap or interrupt."""

from __future__ import annotations

from math import prod

import numpy as np

from contractile.kernels.numpy import long_products
from contractile.kernels.numpy.long_products import COLUMNS, ROWS, TERMS
from contractile.recipe import (
    LONGEST_RUNNING_SUM,
    WIDER,
    needs_blocks,
)

_BLOCK = 512
_MOST_BLOCK_SUMS = 2**15
# matmul holds the GIL for an output of up to so many elements, however long the sum.
_UNDER_THE_GIL = 500
# A long product with a result of up to this size is cut along its sum, for which it
# needs a temporary result.
_SMALL_RESULT_BYTES = 2**20


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Do ``np.matmul(a, b, out=out)``, letting other threads run or interrupt it."""
    if not long_products.is_long(a, out):
        _multiply_at_once(a, b, out)
        return
    symmetric = a.__array_interface__ == b.mT.__array_interface__
    small = prod(out.shape[-2:]) * out.itemsize <= _SMALL_RESULT_BYTES
    cut = (TERMS,) if small else (ROWS, COLUMNS)
    for part in long_products.parts(a, b, out, cut, symmetric):
        if part.terms.start:
            addend = np.empty_like(part.out)
            _multiply_at_once(part.a, part.b, addend)
            np.add(part.out, addend, out=part.out)
        elif symmetric and part.columns.start < part.rows.start:
            part.out[...] = out[*part.stack, part.columns, part.rows].mT
        else:
            _multiply_at_once(part.a, part.b, part.out)


def _multiply_at_once(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    rows, columns = out.shape[-2:]
    if needs_blocks(rows, columns, a.shape[-1], out.dtype):
        return _multiply_in_blocks(a, b, out)
    # dot lets go of the GIL, but takes one matrix at a time and copies strided ones.
    if out.size <= _UNDER_THE_GIL and rows * columns * a.shape[-1] >= 2**14:
        first = (0,) * (out.ndim - 2)
        if a[first].flags.forc and b[first].flags.forc:
            a = np.broadcast_to(a, out.shape[:-2] + a.shape[-2:])
            b = np.broadcast_to(b, out.shape[:-2] + b.shape[-2:])
            for index in np.ndindex(out.shape[:-2]):
                out[index] = np.dot(a[index], b[index])
            return
    if columns > rows:
        a, b, out = b.mT, a.mT, out.mT
    np.matmul(a, b, out=out)
    return None


def _multiply_in_blocks(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Multiply a short stretch of the sum at a time, and add those in a wider dtype.

    For few results BLAS keeps running sums, which would lose digits.
    """
    along = a.strides[-1] == a.itemsize and b.strides[-2] == b.itemsize
    lanes = along and 1 in out.shape[-2:]  # Each lane of a vector has its own sum.
    length, block = a.shape[-1], LONGEST_RUNNING_SUM * 4 if lanes else _BLOCK
    block = min(block, max(_BLOCK, length // (_UNDER_THE_GIL // out.size + 1)))
    a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
    if out.size > _MOST_BLOCK_SUMS // 2:
        for x, y, z in zip(a, b, out, strict=True):
            _multiply_in_blocks(x, y, z)
        return
    whole, step = length // block * block, _MOST_BLOCK_SUMS // out.size * block
    total = np.matmul(a[..., whole:], b[..., whole:, :]).astype(WIDER[out.dtype])
    for start in range(0, whole, step):
        part = slice(start, min(start + step, whole))
        left = a[..., part].reshape(*a.shape[:-1], -1, block, copy=False)
        right = b[..., part, :].reshape(
            *b.shape[:-2], -1, block, b.shape[-1], copy=False
        )
        total += np.matmul(left.swapaxes(-2, -3), right).sum(-3, total.dtype)
    np.copyto(out, total, casting="same_kind")
