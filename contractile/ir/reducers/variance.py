"""The variance, in one pass that loses no digits to a large mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import (
    INDEX,
    Parts,
    Reducer,
    State,
    double_of,
)


@dataclass(frozen=True)
class Variance(Reducer):
    """Finds the variance from a count, a mean and a sum of squared deviations."""

    skip_nan: bool = False
    ddof: float = 0

    name = "var"

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        mean = double_of(values)
        # NumPy's nanvar of integers is its var. The count's dtype tells ``finish``.
        count = np.dtype(np.float64) if values.kind in "fc" else INDEX
        return (count, ()), (mean, ()), (np.finfo(mean).dtype, ())

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return 0, 0, 0

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        present = rows == rows if self.skip_nan else np.ones(rows.shape, bool)
        count = present.sum(-1)
        mean = rows.sum(-1, state[1].dtype, where=present) / np.maximum(count, 1)
        squares = (abs(rows - mean[..., None]) ** 2).sum(-1, where=present)
        self.merge(state, (count, mean, squares))

    def merge(self, state: State, other: State) -> None:
        """Merge by Chan's update of the count, the mean and the squared deviations."""
        count, mean, squares = state
        delta = other[1] - mean
        shift = delta * (other[0] / np.maximum(count + other[0], 1))
        # In this order an empty side gives 0 even where the square would overflow.
        squares += (shift * count * delta.conj()).real + other[2]
        mean += shift
        count += other[0]

    def gives_nan_without_freedom(self, count_dtype: np.dtype) -> bool:
        """Return whether too few values give NaN, as in nanvar, and not infinity."""
        return self.skip_nan and count_dtype.kind == "f"

    def finish(self, state: State) -> np.ndarray:
        count, _, squares = state
        freedom = np.maximum(count.astype(squares.dtype) - float(self.ddof), 0.0)
        if self.gives_nan_without_freedom(count.dtype):
            freedom = np.where(freedom > 0, freedom, np.nan)
        return squares / freedom

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return (np.nanvar if self.skip_nan else np.var)(rows, -1, ddof=self.ddof)
