"""Products of many floating-point numbers, which cannot overflow on the way.

NumPy multiplies from first to last, so a leading zero or alternating factors keep its
product finite. Slices multiply in another order, where a part alone may overflow. So a
partial product is kept as a mantissa and a separate binary exponent.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.contraction import Shape

# A product of this many mantissas is well within the range of a double.
_BLOCK = 512


def scaled(mantissas: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return ``mantissas * 2**exponents``, for real or complex mantissas."""
    if mantissas.dtype.kind != "c":
        return np.ldexp(mantissas, exponents)
    result = np.empty(np.broadcast(mantissas, exponents).shape, mantissas.dtype)
    np.ldexp(mantissas.real, exponents, out=result.real)
    np.ldexp(mantissas.imag, exponents, out=result.imag)
    return result


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return mantissas near 1 and exponents, as ``np.frexp`` does for real values."""
    if values.dtype.kind != "c":
        return np.frexp(values)
    exponents = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1]
    return scaled(values, -exponents), exponents


def product(values: np.ndarray, axes: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return the mantissas and exponents of a product over ``axes``, keeping them."""
    shape = [1 if axis in axes else n for axis, n in enumerate(values.shape)]
    rows = np.moveaxis(values, axes, range(-len(axes), 0))
    wide = rows.astype(np.promote_types(values.dtype, np.float64), order="C")
    mantissas, exponents = _split(wide.reshape(prod(shape), -1))
    total = exponents.sum(1, np.int64)
    while (length := mantissas.shape[1]) > 1:
        blocks = np.multiply.reduceat(mantissas, np.arange(0, length, _BLOCK), 1)
        mantissas, exponents = _split(blocks)
        total += exponents.sum(1, np.int64)
    return mantissas.reshape(shape), total.reshape(shape)


def merge(state: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> None:
    """Multiply ``state`` by ``other``. Each is mantissas and exponents."""
    mantissas, exponents = state
    mantissas[...], carried = _split(mantissas * other[0])
    exponents += other[1] + carried
