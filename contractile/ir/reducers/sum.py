"""The sum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import (
    Parts,
    UfuncReducer,
)


@dataclass(frozen=True)
class Sum(UfuncReducer):
    """Adds the values. Half precision is rounded only at the end."""

    name = "sum"
    adds = True
    casts_values = True

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return ((np.dtype(np.float32) if result == np.float16 else result, ()),)

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (0,)

    def ufunc(self, dtype: np.dtype) -> np.ufunc:
        return np.add

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.sum(rows, -1, dtype)
