"""The mean, whose sum and count are found together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.reducers.base import INDEX, Parts, Reducer, State, double_of


@dataclass(frozen=True)
class Mean(Reducer):
    """Finds the mean from a count and a sum in double precision."""

    skip_nan: bool = False

    name = "mean"

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (INDEX, ()), (double_of(values), ())

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return 0, 0

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        present = rows == rows if self.skip_nan else np.ones(rows.shape, bool)
        total = rows.sum(-1, state[1].dtype, where=present)
        self.merge(state, (present.sum(-1), total))

    def merge(self, state: State, other: State) -> None:
        for ours, theirs in zip(state, other, strict=True):
            ours += theirs

    def finish(self, state: State) -> np.ndarray:
        return state[1] / state[0]
