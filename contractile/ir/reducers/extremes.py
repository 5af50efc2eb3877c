"""The minimum and the maximum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import (
    UfuncReducer,
)


def last_in_order(dtype: np.dtype, high: bool, nan: bool = False) -> Any:
    """Return the highest or the lowest value of a dtype, or NaN if asked and it can."""
    if dtype.kind == "b":
        return high
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if high else np.iinfo(dtype).min
    value = np.nan if nan else np.inf if high else -np.inf
    return complex(value, value) if dtype.kind == "c" else value


@dataclass(frozen=True)
class Min(UfuncReducer):
    """Finds the smallest value. A NaN wins, unless it is skipped."""

    skip_nan: bool = False

    name = "min"

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (last_in_order(dtype, high=True, nan=self.skip_nan),)

    def ufunc(self, dtype: np.dtype) -> np.ufunc:
        return np.fmin if self.skip_nan else np.minimum

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.nanmin(rows, -1) if self.skip_nan else np.min(rows, -1)


@dataclass(frozen=True)
class Max(UfuncReducer):
    """Finds the largest value. A NaN wins, unless it is skipped."""

    skip_nan: bool = False

    name = "max"

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (last_in_order(dtype, high=False, nan=self.skip_nan),)

    def ufunc(self, dtype: np.dtype) -> np.ufunc:
        return np.fmax if self.skip_nan else np.maximum

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.nanmax(rows, -1) if self.skip_nan else np.max(rows, -1)
