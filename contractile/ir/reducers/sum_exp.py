"""The sum in a softmax or a log-sum-exp, in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import (
    Parts,
    Reducer,
    State,
)
from contractile.ir.reducers.extremes import Max


@dataclass(frozen=True)
class SumExp(Reducer):
    """Finds ``exp(x - x.max()).sum()``, by rescaling the sum as the maximum rises.

    The state is the maximum so far, and the sum relative to it.
    """

    name = "sumexp"

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (values, ()), (np.dtype(np.float64), ())

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return *Max().identity(dtype), 0

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        largest = rows.max(-1)
        terms = np.exp(rows - _shift(largest)[..., None])
        self.merge(state, (largest, terms.sum(-1, np.float64)))

    def merge(self, state: State, other: State) -> None:
        largest = np.maximum(state[0], other[0])
        shift = _shift(largest)
        state[1][...] = sum(
            x[1] * np.exp(x[0] - shift, dtype=np.float64) for x in (state, other)
        )
        state[0][...] = largest

    def finish(self, state: State) -> np.ndarray:
        # An infinite maximum is subtracted from itself, which gives NaN.
        return np.where(np.isinf(state[0]), np.nan, state[1])

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.exp(rows - rows.max(-1, keepdims=True)).sum(-1)


def _shift(largest: np.ndarray) -> np.ndarray:
    """Return what to subtract from exponents: their maximum, but never -inf."""
    return np.where(np.isneginf(largest), np.finfo(largest.dtype).min, largest)
