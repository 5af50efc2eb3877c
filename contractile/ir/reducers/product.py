"""Products of many floating-point numbers, which cannot overflow on the way.

NumPy multiplies from first to last, so a leading zero or alternating factors keep its
product finite. Slices multiply in another order, where a part alone may overflow. So a
partial product is kept as a mantissa and a separate binary exponent.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import (
    INDEX,
    Parts,
    State,
    UfuncReducer,
    double_of,
)

# A product of this many mantissas is well within the range of a double.
_BLOCK = 512


@dataclass(frozen=True)
class Product(UfuncReducer):
    """Multiplies the values. Integers and booleans need no separate exponent."""

    name = "prod"
    casts_values = True

    def ufunc(self, dtype: np.dtype) -> np.ufunc | None:
        return None if _is_scaled(dtype) else np.multiply

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        if _is_scaled(result):
            return (double_of(result), ()), (INDEX, ())
        return ((result, ()),)

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (1, 0) if _is_scaled(dtype) else (1,)

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        if not _is_scaled(state[0].dtype):
            super().update(state, rows, indices)
            return
        if state[0].dtype.kind != "c":
            rows = rows.real
        mantissas, exponents = _split(rows.astype(double_of(rows.dtype), order="C"))
        total = exponents.sum(-1, np.int64)
        while (length := mantissas.shape[-1]) > 1:
            blocks = np.multiply.reduceat(mantissas, np.arange(0, length, _BLOCK), -1)
            mantissas, exponents = _split(blocks)
            total += exponents.sum(-1, np.int64)
        self.merge(state, (mantissas[..., 0], total))

    def merge(self, state: State, other: State) -> None:
        if not _is_scaled(state[0].dtype):
            super().merge(state, other)
            return
        mantissas, exponents = state
        mantissas[...], carried = _split(mantissas * other[0])
        exponents += other[1] + carried

    def finish(self, state: State) -> np.ndarray:
        return _scaled(*state) if _is_scaled(state[0].dtype) else state[0]

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.prod(rows, -1, dtype)


def _is_scaled(dtype: np.dtype) -> bool:
    return dtype.kind in "fc"


def _scaled(mantissas: np.ndarray, exponents: np.ndarray) -> np.ndarray:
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
    return _scaled(values, -exponents), exponents
